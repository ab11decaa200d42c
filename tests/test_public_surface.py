"""The public surface is promised for ever, so it changes only on purpose.

After adding to it, run this file as a script to write release2/surface.txt again. Nothing may leave it.
"""

import dataclasses
import inspect
import re
from pathlib import Path

from sketchfuse import compiler, ir, runtime
from sketchfuse.compiler import cli, onnx_backend, plugin
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.sf.library import operators
from sketchfuse.compiler.sketching.workload import AuxiliaryTensor
from sketchfuse.runtime.manifest import Tensor
from sketchfuse.runtime.model import KernelTime
from sketchfuse.runtime.opencl import C_SOURCES

PINNED = Path(__file__).parent / "release2/surface.txt"
RELEASE_ONE = Path(__file__).parent / "format1/surface.txt"


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature(bare)))


def python_surface():
    for module in (compiler, ir, runtime):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + (parameters(item) if inspect.isfunction(item) or item is compiler.Context else "")
            for key, member in vars(item).items() if inspect.isclass(item) else ():
                if not key.startswith("_"):
                    yield f"{path}.{key}{parameters(member) if inspect.isfunction(member) else ''}"
    yield from (f"{module.__name__}.{name}" for module in (onnx_backend, plugin) for name in module.__all__)
    for kind in (KernelTime, Tensor, AuxiliaryTensor, ir.TensorType):
        yield f"fields of {kind.__name__}: {' '.join(each.name for each in dataclasses.fields(kind))}"
    yield from (f"option {each.name}" for each in dataclasses.fields(Options))
    yield from (f"operator {name} = {kind.__name__}{parameters(kind)}" for name, kind in operators().items())


def command_surface():
    for name, command in cli.sketchfuse.commands.items():
        flags = (flag for each in command.params for flag in each.opts if flag.startswith("-"))
        yield f"sketchfuse {name} {' '.join(sorted(flags))}"


def c_surface():
    for header in ("types.h", "package.h"):
        text = re.sub(
            r"/\*.*?\*/|^#ifdef __cplusplus.*?#endif|^#.*?$", "", (C_SOURCES / header).read_text(), flags=re.S | re.M
        )
        yield from (" ".join(each.split()) for each in re.findall(r"(?:[^;{]|\{.*?\})+;", text, re.S))


def surface():
    return sorted((*python_surface(), *command_surface(), *c_surface()))


def test_the_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text("utf-8").splitlines()


def extends(new, old):
    """A command may gain flags. A call may gain optional parameters, and a record or an enum members, at the end."""
    if old.startswith("sketchfuse "):
        return new.split()[:2] == old.split()[:2] and set(old.split()) <= set(new.split())
    if old.startswith("fields of "):
        return f"{new} ".startswith(f"{old} ")
    if old.startswith("typedef enum"):
        members, _, name = old.partition(" }")
        return new.startswith(members) and new.endswith(name)
    optional = r"((, )?\w+=[^,]+)*\)" if old.endswith(")") else ""
    return bool(re.fullmatch(re.escape(old.removesuffix(")")) + optional, new))


def test_all_of_release_ones_surface_is_kept():
    today = surface()
    changed = set(RELEASE_ONE.read_text("utf-8").splitlines()) - set(today)
    assert [old for old in changed if not any(extends(new, old) for new in today)] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), "utf-8")
