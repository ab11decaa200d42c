"""`jit`: a NumPy function, or a model, that is compiled as it is called. docs/jit.md is the guide."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MethodType
from typing import Any

from sketchfuse.codegen.package import check_destination, check_name
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph

from ..driver import api
from ..driver.loading import LoadOptions
from ..driver.options import Options, PathName
from ..driver.reading import as_asked, source_of
from ..system.limits import memory_blamed
from .explaining import explanation
from .loading import loaded, options_for_here
from .recording import Call, Recording, record
from .running import Compiled
from .signatures import Layout, refuse_unhashable
from .trees import Form, flatten

MOST_PACKAGES = 64
"""That one function keeps loaded. Each holds a library and a file descriptor, and the disk cache has it too."""


def jit(function: Any = None, /, *, threads: int | None = None, device: str | int | None = None, **options: Any) -> Any:
    """Compile a NumPy function, or a model that `compile` takes, for the arguments that it is called with.

    `threads` and `device` are as in `load`, and the other options as in `compile`. Without a function, this gives
    a decorator.
    """
    loading = LoadOptions(threads, device)
    chosen = options_for_here(options, loading)
    if function is None:
        return lambda function: Function(function, chosen, loading)
    return Function(function, chosen, loading)


@dataclass
class _Variants:
    """The packages for calls that differ only in their Python numbers."""

    constant: tuple[int, ...]
    """The positions of the numbers that are compiled in."""
    first: Sequence[Any]
    """The first call's values for them, and for any that have since become inputs, by position."""
    needed: set[int] = field(default_factory=set)
    """Those that the function cannot be traced without."""
    packages: dict[Hashable, Compiled] = field(default_factory=dict)

    def key(self, leaves: Sequence[Any]) -> Hashable:
        # As text, NaN equals itself, and -0.0 differs from 0.0.
        return tuple([repr(leaves[position]) for position in self.constant]) if self.constant else ()


class Function:
    """Comes from `jit`."""

    def __init__(self, function: Any, options: Options, loading: LoadOptions) -> None:
        self._options, self._loading = options, loading
        self._function, self._name, self._parameters = _traceable(function, options)
        if self._function is function:
            functools.update_wrapper(self, function, updated=())
        self._layouts: dict[Form, tuple[Layout, dict[Hashable, _Variants]]] = {}
        self._loaded: list[tuple[_Variants, Hashable]] = []
        self._lock = threading.RLock()

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        leaves: list[Any] = []
        form = flatten((arguments, keywords), leaves)
        try:
            layout, by_types = self._layouts[form]
        except (KeyError, TypeError):
            layout = self._layout(form)
            if layout.is_traced:
                return self._function(*arguments, **keywords)
            layout, by_types = self._layouts.setdefault(form, (layout, {}))
        arrays = layout.in_numpy(leaves)
        variants = by_types.get(layout.types(arrays))
        compiled = variants and variants.packages.get(variants.key(arrays))
        if not compiled:
            with self._lock:
                compiled = self._compile(Call(form, arrays, layout.names), layout, by_types)
        return compiled.run(leaves, arrays, layout.export)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def explain(self, /, *arguments: Any, **keywords: Any) -> str:
        """The kernels for these arguments, and why each edge between two is not fused. Nothing is built."""
        graph = self._graphs_to_ship(arguments, keywords)[0]
        return explanation(api.make_plan(graph, self._options.targets[0], self._options))

    def save(self, folder: PathName, /, *arguments: Any, **keywords: Any) -> Path:
        """Write an ordinary package for these arguments, as `compile` does. Python numbers are compiled in."""
        check_name(self._options.name)
        check_destination(folder)
        with memory_blamed():
            api.compile_graphs(self._graphs_to_ship(arguments, keywords), folder, self._options)
        return Path(folder)

    def _layout(self, form: Form) -> Layout:
        layout = Layout.of(form, self._parameters, self._options.shapes)
        if not layout.is_traced:
            refuse_unhashable(form, self._parameters)
        return layout

    def _compile(self, call: Call, layout: Layout, by_types: dict[Hashable, _Variants]) -> Compiled:
        numbers = [leaf if position in layout.numbers else None for position, leaf in enumerate(call.leaves)]
        variants = by_types.setdefault(layout.types(call.leaves), _Variants(layout.numbers, numbers))
        self._let_vary(call, layout, variants)
        key = variants.key(call.leaves)
        if key in variants.packages:
            return variants.packages[key]
        recordings = self._record(call, set(layout.numbers) - set(variants.constant))
        graphs = [recording.graph for recording in recordings]
        model = loaded(graphs, self._options, self._loading) if graphs[0].outputs else None
        # Without its nodes and constants, which the package has in its own form.
        summary = replace(recordings[0], graph=Graph(self._name, (), (), {}))
        compiled = variants.packages[key] = Compiled(summary, model)
        self._loaded.append((variants, key))
        if len(self._loaded) > MOST_PACKAGES:
            oldest, old_key = self._loaded.pop(0)
            oldest.packages.pop(old_key, None)
        return compiled

    def _let_vary(self, call: Call, layout: Layout, variants: _Variants) -> None:
        """A number that has changed, as a learning rate does, becomes an input unless the function needs its value."""
        for position in variants.constant:
            number = call.leaves[position]
            if position in variants.needed or repr(number) == repr(variants.first[position]):
                continue
            constant = tuple(other for other in variants.constant if other != position)
            try:
                for recording in self._record(call, set(layout.numbers) - set(constant)):
                    # A device may lack the 64-bit types that Python's numbers have.
                    api.make_plan(recording.graph, self._options.targets[0], replace(self._options, dump_ir=None))
            except Exception:
                # Any code may meet the number, and fail in its own way. A fault of its own comes up again later.
                variants.needed.add(position)
            else:
                variants.packages, variants.constant = {}, constant

    def _record(self, call: Call, varying: set[int]) -> list[Recording]:
        """One for each combination of the listed sizes."""
        recordings = [
            record(self._function, self._name, call, bindings, varying) for bindings in self._options.bindings
        ]
        if len({(recording.form, recording.results, recording.changes) for recording in recordings}) > 1:
            raise UserError(f"{self._name} returns or changes different things for the sizes that dims lists")
        return [replace(recording, graph=as_asked(recording.graph, self._options)) for recording in recordings]

    def _graphs_to_ship(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Graph]:
        leaves: list[Any] = []
        form = flatten((arguments, keywords), leaves)
        layout = self._layout(form)
        graphs = [
            recording.whole_graph()
            for recording in self._record(Call(form, layout.in_numpy(leaves), layout.names), set())
        ]
        if not graphs[0].outputs:
            raise UserError(f"{self._name} returns no array, and changes none")
        return graphs


def _traceable(given: Any, options: Options) -> tuple[Callable[..., Any], str, list[str]]:
    """A function, its name, and the names of its positional parameters."""
    if options.weights is not None:
        raise UserError("weights is for .sf files, which `compile` takes")
    if callable(given) and not any(kind.__module__.startswith("torch.") for kind in type(given).__mro__):
        if options.constants or options.outputs or options.data_bound:
            raise UserError("constants, outputs and data_bound are for a model; give them to the jit of that model")
        try:
            parameters = list(inspect.signature(given).parameters.values())
        except ValueError:  # Some built-in functions do not say.
            parameters = []
        positional = [
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        return given, str(getattr(given, "__name__", "function")).strip("<>"), positional
    from .models import ModelFunction  # ONNX is slow to import.

    source = source_of(given)
    if source.is_text:
        raise UserError(f"jit takes functions and ONNX models; use compile for {source.model}")
    model = ModelFunction(source, options)
    return model, model.name, model.input_names
