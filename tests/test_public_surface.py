"""The public surface is promised for ever, so it changes only on purpose.

After adding to it, run this file as a script to write format1/surface.txt again. No line may leave that file, except
for one that gains an optional parameter at its end.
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

PINNED = Path(__file__).parent / "format1/surface.txt"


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


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), "utf-8")
