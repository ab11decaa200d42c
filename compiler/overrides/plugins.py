"""Loads a researcher's operators, rewrites, policies, rules, templates and cost model from Python modules."""

import hashlib
import importlib
import os
import sys
import traceback
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from sketchfuse.codegen.plan.scheduler import CostModel, own_estimate
from sketchfuse.codegen.schedule import Schedule
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.rules import Rule
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.operator import Composite

from ..fusion.policies import Policy

_LISTS: Mapping[str, tuple[str, Callable[[Any], bool]]] = {
    "POLICIES": ("Policy objects", lambda item: isinstance(item, Policy)),
    "RULES": ("functions", callable),
    "TEMPLATES": ("subclasses of Schedule", lambda item: isinstance(item, type) and issubclass(item, Schedule)),
    "OPERATORS": ("operators' classes", lambda item: isinstance(item, type) and issubclass(item, Composite)),
    "REWRITES": ("functions", callable),
}
"""The lists that a plug-in may define: what each holds, in words and as a test."""
_NAMES = (*_LISTS, "ONNX_OPERATORS", "COST_MODEL")


@dataclass(frozen=True)
class Plugins:
    files: tuple[Path, ...]
    policies: Mapping[str, Policy]
    rules: tuple[Rule, ...]
    templates: tuple[type[Schedule], ...]
    cost_model: CostModel
    operators: tuple[type[Composite], ...]
    onnx_operators: Mapping[str, Callable[..., Any]]
    rewrites: tuple[Callable[..., Any], ...]

    @property
    def steers(self) -> bool:
        """Whether they have a say in fusion or scheduling, and not only in what the graph is."""
        return bool(self.policies or self.rules or self.templates) or self.cost_model is not own_estimate

    def rewritten(self, graph: Graph) -> Graph:
        if not self.rewrites:
            return graph
        from .rewrites import rewritten  # The tracer is slow to import.

        return rewritten(graph, self.rewrites)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """An exception that passes through a plug-in's code is the user's to mend, and no bug of the compiler."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            if place := _place(error, self.files):
                raise UserError(f"--plugin: {place}{type(error).__name__}: {error}") from error
            raise


def load_plugins(names: Sequence[str | os.PathLike[str]]) -> Plugins:
    """Each name is a `.py` file, or a module that Python can import or that lies in the current folder."""
    modules = [_load(os.fspath(name)) for name in dict.fromkeys(names)]
    policies, rules, templates, operators, rewrites = (
        tuple(item for module in modules for item in _list(module, key)) for key in _LISTS
    )
    cost_models = [module.COST_MODEL for module in modules if hasattr(module, "COST_MODEL")]
    if len(cost_models) > 1 or not all(map(callable, cost_models)):
        raise UserError("--plugin: only one plug-in may define COST_MODEL, as a function of a job and a schedule")
    files = tuple(Path(module.__file__) for module in modules if module.__file__)
    by_name = {policy.name: replace(policy, rules=tuple(map(_checked_rule, policy.rules))) for policy in policies}
    cost_model = _returning(cost_models[0], Real, "seconds") if cost_models else own_estimate
    _refuse_repeats("operator", [operator.name for operator in dict.fromkeys(operators)])
    translations = [_onnx_operators(module) for module in modules]
    _refuse_repeats("ONNX operator", [name for table in translations for name in table])
    rules = tuple(map(_checked_rule, rules))
    return Plugins(files, by_name, rules, templates, cost_model, operators, ChainMap(*translations), rewrites)


def _refuse_repeats(kind: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"--plugin: the {kind} {name!r} is defined {count} times")


def _onnx_operators(module: ModuleType) -> dict[str, Callable[..., Any]]:
    found = getattr(module, "ONNX_OPERATORS", {})
    if not isinstance(found, dict) or not all("." in str(key).strip(".") and callable(found[key]) for key in found):
        raise UserError(
            f"--plugin {module.__file__}: ONNX_OPERATORS must be a dict from a domain and a name, "
            "such as 'com.example.Swish', to an operator's class or a function"
        )
    return found


def _checked_rule(rule: Rule) -> Rule:
    return _returning(rule, Verdict, "a Verdict")


def _returning(function: Callable[..., Any], kind: type, description: str) -> Callable[..., Any]:
    """A result of the wrong type would only fail later, far from the plug-in."""

    def checked(*arguments: Any) -> Any:
        if not isinstance(result := function(*arguments), kind):
            raise UserError(
                f"--plugin: {getattr(function, '__name__', function)} must return {description}, not {result!r}"
            )
        return result

    return checked


def _load(name: str) -> ModuleType:
    names_a_file = name.lower().endswith(".py")
    path = Path(name if names_a_file else f"{name.replace('.', '/')}.py").absolute()
    missing = UserError(f"--plugin: {name!r} is neither a .py file nor a module that Python can import")
    if names_a_file and not path.is_file():
        raise missing
    try:
        module = _run_file(path) if path.is_file() else importlib.import_module(name)
    except Exception as error:
        # It may be the plug-in that is missing, or a package around it, or else something that it imports.
        if isinstance(error, ModuleNotFoundError) and not path.is_file() and f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise UserError(f"--plugin {name}: {_place(error, [path])}{type(error).__name__}: {error}") from error
    if not any(hasattr(module, key) for key in _NAMES):
        raise UserError(f"--plugin {name}: it defines none of {', '.join(_NAMES)}")
    return module


def _run_file(path: Path) -> ModuleType:
    # Compiled from its text each time, so that an edit takes effect in a process that loaded it before.
    source = path.read_bytes()
    module = ModuleType(f"sketchfuse_plugin_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module


def _list(module: ModuleType, key: str) -> Sequence[Any]:
    description, accepts = _LISTS[key]
    found = getattr(module, key, ())
    if not isinstance(found, list | tuple) or not all(map(accepts, found)):
        raise UserError(f"--plugin {module.__file__}: {key} must be a list of {description}")
    return found


def _place(error: Exception, files: Sequence[Path]) -> str:
    """The innermost line of these files that the exception passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in files]
    return f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
