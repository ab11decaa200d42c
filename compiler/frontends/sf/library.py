"""What a `.sf` file can call, besides its own blocks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from sketchfuse.ir import ops
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.operator import Operator

from ..bindings import Bindings


@cache
def operators() -> Mapping[str, type[Operator]]:
    """Every operator that `sketchfuse.ir.ops` exports, by its name in `.sf`."""
    return {kind.name: kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, Operator)}


def _read_onnx(path: Path, bindings: Bindings) -> Graph:
    from ..onnx import read_onnx  # It is slow to import, and few files need it.

    return read_onnx(path, bindings)


@dataclass(frozen=True)
class Library:
    extra_operators: Sequence[type[Operator]] = ()
    read_onnx: Callable[[Path, Bindings], Graph] = _read_onnx

    @cached_property
    def operators(self) -> Mapping[str, type[Operator]]:
        """A plug-in's operator hides ours of the same name, so that one added in a later release breaks no file."""
        return {**operators(), **{kind.name: kind for kind in self.extra_operators}}
