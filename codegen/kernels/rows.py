"""The order of work in a sketch of reductions: one pass over the row for each, and a last one to store."""

from dataclasses import dataclass

from sketchfuse.ir.fusion.sketch import Sketch, is_floating
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.ops.components.reductions import Reduce


@dataclass(frozen=True)
class RowPass:
    root: Node
    keeps_operand: bool
    """Whether the operand takes work to compute and is needed again."""
    settles: tuple[Value, ...]
    """The values with one element for each row that can be computed after this pass."""

    @property
    def operator(self) -> Reduce:
        assert isinstance(self.root.operator, Reduce)
        return self.root.operator

    @property
    def operand(self) -> Value:
        return self.root.inputs[0]


def is_per_row(sketch: Sketch, value: Value) -> bool:
    return value.type.elements == sketch.roots[0].output.type.elements


def row_passes(sketch: Sketch) -> list[RowPass]:
    passes = []
    for number, root in enumerate(sketch.roots):
        (operand,) = root.inputs
        is_needed = operand in sketch.outputs or len(sketch.readers[operand]) > 1
        takes_work = not all(map(is_floating, sketch.part([operand]).nodes))
        ready = sketch.downstream([root.output]) - sketch.downstream(
            later.output for later in sketch.roots[number + 1 :]
        )
        settles = tuple(value for value in sketch.producers if value in ready and is_per_row(sketch, value))
        passes.append(RowPass(root, is_needed and takes_work, settles))
    return passes
