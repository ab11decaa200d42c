"""The importer's builder. It remembers where each value comes from, and makes sizes agree that ONNX says must.

With ranges, two extents that are equal in every valid run may be spelled differently, as `H` and `2 * (H // 2)` are.
Such an operand is refitted, and each run then checks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sketchfuse.ir import index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.graph import Node, Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.ops.components.index_maps import may_be_equal, replace_at
from sketchfuse.ir.ops.control import Control
from sketchfuse.ir.types import Shape


class Recorder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.producers: dict[Value, Node] = {}
        self.order: dict[Node, int] = {}
        """Numbers the nodes as they are added, those of bodies too."""
        self._data: dict[Value, frozenset[Value]] = {}
        """For each result, the inputs and the results of control operators that it depends on."""

    def add_all(self, operator: Operator, *inputs: Value, names: Sequence[str] = ()) -> tuple[Value, ...]:
        is_fixed = all(isinstance(extent, int) for value in inputs for extent in value.shape)
        if not is_fixed or isinstance(operator, ops.Reshape | ops.Broadcast):
            inputs = tuple(self._agreeing(operator, list(inputs)))
        outputs = super().add_all(operator, *inputs, names=names)
        data = frozenset(outputs if isinstance(operator, Control) else ()).union(*map(self._data_behind, inputs))
        self.producers |= dict.fromkeys(outputs, self.nodes[-1])
        self.order[self.nodes[-1]] = len(self.order)
        self._data |= dict.fromkeys(outputs, data)
        return outputs

    def depends_on_data(self, value: Value) -> bool:
        return bool(self._data_behind(value))

    def inputs_behind(self, value: Value) -> list[str]:
        """The names of the model's inputs on whose data the value depends."""
        return sorted(source.name for source in self._data_behind(value).intersection(self.inputs))

    @contextmanager
    def aside(self) -> Iterator[list[Node]]:
        """Collects the nodes of a body."""
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

    def refit(self, value: Value, shape: Shape) -> Value:
        """Unchanged if it can never have that shape, so that the operator which needs the shape says what is wrong."""
        is_possible = len(shape) == value.rank and all(map(may_be_equal, shape, value.shape))
        return self.add(ops.Refit(tuple(shape)), value) if is_possible and tuple(shape) != value.shape else value

    def _data_behind(self, value: Value) -> frozenset[Value]:
        return frozenset() if value.is_constant else self._data.get(value, frozenset([value]))

    def _agreeing(self, operator: Operator, operands: list[Value]) -> list[Value]:
        everyone, rank = range(len(operands)), max((value.rank for value in operands), default=0)
        match operator:
            case Elementwise() | ops.PRelu() | ops.LayerNorm() | ops.RmsNorm():
                for axis in range(-rank, 0):
                    self._unify(operands, [(at, axis) for at in everyone], broadcasts=True)
            case ops.Concat(joined) if rank:
                for axis in set(range(-rank, 0)) - {joined % rank - rank}:
                    self._unify(operands, [(at, axis) for at in everyone])
            case ops.MatMul() if len(operands) == 2:
                self._unify(operands, [(0, -1), (1, -2)])
                for axis in range(-rank, -2):
                    self._unify(operands, [(0, axis), (1, axis)], broadcasts=True)
            case ops.Broadcast(shape) if len(operands) == 1 and rank <= len(shape):
                pairs = zip(operands[0].shape, shape[len(shape) - rank :], strict=True)
                operands[0] = self.refit(operands[0], tuple(new if _may_span(old, new) else 1 for old, new in pairs))
            case ops.Reshape(shape) if len(operands) == 1:
                operands[0] = self._with_elements_of(operands[0], shape)
            case ops.GatherElements(along) if len(operands) == 2 and operands[0].rank == operands[1].rank > 0:
                table, positions = operands
                within = tuple(map(index.minimum, positions.shape, table.shape))
                operands[1] = self.refit(positions, replace_at(within, along % rank, positions.shape[along % rank]))
        return operands

    def _unify(self, operands: list[Value], axes: Sequence[tuple[int, int]], broadcasts: bool = False) -> None:
        """Gives some axes, each counted from the end of an operand, the simplest of their extents."""
        extents = {(at, axis): operands[at].shape[axis] for at, axis in axes if -axis <= operands[at].rank}
        extents = {place: extent for place, extent in extents.items() if extent != 1 or not broadcasts}
        if len(set(extents.values())) < 2:
            return
        common = min(extents.values(), key=lambda extent: (index.size(extent), -index.bounds(extent)[0], str(extent)))
        for (at, axis), extent in extents.items():
            wanted = common if not broadcasts or _may_span(extent, common) else 1
            operands[at] = self.refit(operands[at], replace_at(operands[at].shape, axis, wanted))

    def _with_elements_of(self, x: Value, shape: Shape) -> Value:
        """The axes that differ are merged into one, which is taken to hold what those of `shape` do."""
        old, new = list(x.shape), list(shape)
        if new.count(-1) == 1 and (others := index.product(extent for extent in new if extent != -1)) != 0:
            new[new.index(-1)] = x.type.elements // others
        if -1 in new or index.product(new) == x.type.elements or not index.symbols(*old, *new):
            return x
        before, after = list[Dimension](), list[Dimension]()
        while old and new and old[0] == new[0]:
            before.append(old.pop(0))
            del new[0]
        while old and new and old[-1] == new[-1]:
            after.insert(0, old.pop())
            del new[-1]
        if not may_be_equal(index.product(old), index.product(new)):
            return x
        merged = x if len(old) == 1 else self.add(ops.Reshape((*before, index.product(old), *after)), x)
        return self.refit(merged, (*before, index.product(new), *after))


def _may_span(extent: Dimension, whole: Dimension) -> bool:
    """Whether an axis may be the whole one, rather than one element that is repeated."""
    return extent != 1 and may_be_equal(extent, whole)
