"""The tile IR. docs/architecture.md follows an example through it.

A program is a few grids, one for each launch. At each point of a grid one *team* runs the body: a thread on a CPU,
some work-items on a device. An operation covers a box, given by its axes. How a team gets through that box is left
to the target, which records its choices in `lanes` and `config`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TypeAlias

from sketchfuse.ir import index
from sketchfuse.ir.fusion.placement import Placement
from sketchfuse.ir.fusion.product import Product
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.stencil import Stencil
from sketchfuse.ir.fusion.tiling import Range
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Index, Variable
from sketchfuse.ir.ops.components.index_maps import Subscripts
from sketchfuse.ir.ops.components.reductions import Combining
from sketchfuse.ir.types import DType


class Place(Enum):
    REGISTERS = "registers"
    SCRATCH = "scratch"
    """A thread's own memory on a CPU, and a work-group's local memory on a device."""
    STORED = "stored"


@dataclass(frozen=True, eq=False)
class Tile:
    name: str
    dtype: DType
    extents: tuple[int, ...]
    """Bounds. At a border, or in a small run, less of the tile is used."""
    place: Place
    strides: tuple[int, ...] = ()
    origin: Subscripts = ()
    """The subscripts of its first element. A tile is addressed like the tensor of which it is a part."""
    tensor: Value | None = None
    """The whole tensor, if it is stored."""
    padded: int = 0
    """The room for its innermost axis, if vectors may overrun that."""

    @staticmethod
    def stored(tensor: Value) -> Tile:
        return Tile(tensor.name, tensor.dtype, tuple(map(index.largest, tensor.shape)), Place.STORED, tensor=tensor)

    @property
    def elements(self) -> int:
        """With the padding that its strides leave."""
        spans = [extent * stride for extent, stride in zip(self.extents, self.strides, strict=False)]
        return max([1, self.padded, *spans])

    def address(self, at: Subscripts) -> Index:
        return index.dot(at, self.strides) - index.dot(self.origin, self.strides)


@dataclass(frozen=True)
class Axis:
    """A variable, and the part of its extent that an operation covers."""

    variable: Variable
    range: Range

    @staticmethod
    def whole(name: str, extent: index.Dimension) -> Axis:
        return Axis(Variable(name, extent), Range.whole(extent))

    @property
    def position(self) -> Index:
        return 0 if self.variable.extent == 1 else index.of(self.variable)

    @property
    def is_whole(self) -> bool:
        return self.range.start == 0 and index.at_most(self.variable.extent, self.range.stop)

    def is_aligned(self, unit: int) -> bool:
        """Whether the range begins and ends between units. Only the axis's own end may then cut one short."""
        ends = () if self.is_whole else (self.range.start, self.range.stop)
        return all(factor % unit == 0 for end in ends for _, factor in index.terms(end))


@dataclass(frozen=True)
class Lanes:
    """The axis along which an operation moves vectors."""

    variable: Variable
    width: int
    may_overrun: bool = False
    """Whether the last vector may be whole: only padded tiles lie along this axis."""
    turned_to: Variable | None = None
    """If a map's stores lie along another axis. Runs of `width` results are then transposed, a square at a time."""
    folded: int = 1
    """This many neighbouring lanes belong to one row of a reduction, and each ends up with that row's result."""


@dataclass(frozen=True)
class Element:
    """Ties a value of a formula to one element of a tile."""

    value: Value
    tile: Tile
    at: Subscripts


@dataclass(frozen=True, eq=False)
class Formula:
    """Components with no root, which give one element at a time. What no tile supplies is read from stored tensors."""

    sketch: Sketch
    placement: Placement = field(default_factory=lambda: Placement({}, frozenset()))
    """Where its results are computed."""
    held: Mapping[Value, Tile] = field(default_factory=dict)
    """These are read wherever the index maps lead."""
    loads: tuple[Element, ...] = ()

    @staticmethod
    def of(sketch: Sketch, results: Mapping[Value, Subscripts], loads: Iterable[Element] = ()) -> Formula:
        """Each result is computed backwards from its own subscripts."""
        return Formula(sketch, Placement(results, frozenset()), loads=tuple(loads))

    @staticmethod
    def reading(results: Mapping[Value, Subscripts], loads: Iterable[Element] = ()) -> Formula:
        """One with no components, whose results are elements of tensors or of tiles."""
        return Formula.of(Sketch((), ()), results, loads)

    @property
    def tiles(self) -> list[Tile]:
        return [*self.held.values(), *(load.tile for load in self.loads)]


@dataclass(frozen=True, eq=False)
class Map:
    """Computes a formula over a box, and writes its results to tiles."""

    axes: tuple[Axis, ...]
    """Outermost in memory first."""
    formula: Formula
    stores: tuple[Element, ...]
    lanes: Lanes | None = None

    @property
    def results(self) -> list[tuple[Value, Subscripts]]:
        """The values that it stores, each with the subscripts at which it is computed."""
        return [(store.value, self.formula.placement.at[store.value]) for store in self.stores]


@dataclass(frozen=True, eq=False)
class Reduce:
    """For each point of `axes`, combines the operand `over` more axes. The epilogue takes the result."""

    operator: Combining
    axes: tuple[Axis, ...]
    over: tuple[Axis, ...]
    formula: Formula
    operand: Value
    result: Tile
    epilogue: Map
    keeps: tuple[Element, ...] = ()
    """Stores of the operand, for later operations."""
    lanes: Lanes | None = None
    config: object = None

    @property
    def has_lanes_along_rows(self) -> bool:
        """Whether a vector holds terms of one row, and not one term of each of several rows."""
        return lane_axis(self.over, self.lanes) is not None


@dataclass(frozen=True, eq=False)
class Scan:
    """A sum whose epilogue takes every partial result."""

    axes: tuple[Axis, ...]
    over: tuple[Axis, ...]
    formula: Formula
    operand: Value
    result: Tile
    epilogue: Map
    lanes: Lanes | None = None


@dataclass(frozen=True)
class Read:
    value: Value
    at: Subscripts
    """Outside the tensor, a convolution's operand reads as 0."""


@dataclass(frozen=True)
class Panels:
    """A packed operand. Under the `leading` subscripts it is `[panels, depth, width]`, starting at panel `first`."""

    tensor: Value
    leading: Subscripts
    width: int
    first: Index = 0


@dataclass(frozen=True, eq=False)
class Dot:
    """Multiplies `rows` by `depth` with `depth` by `columns`.

    Products of one left operand may lie side by side in the columns. Each has an epilogue, whose last axis is its own
    part of them.
    """

    rows: tuple[Axis, ...]
    columns: Axis
    depth: Axis
    formula: Formula
    left: Read
    right: Read | Panels
    result: Tile
    """Its element type is the accumulator's."""
    epilogues: tuple[Map, ...]
    convolution: Product | None = None
    """If the depth runs over a window's taps, and within each over the channels."""
    config: object = None

    @property
    def channels(self) -> index.Dimension:
        return self.convolution.channels if self.convolution else self.depth.variable.extent

    def first_column(self, epilogue: Map) -> Index:
        return self.columns.range.start - epilogue.axes[-1].range.start


@dataclass(frozen=True, eq=False)
class Window:
    """Slides a stencil over a box of its result."""

    stencil: Stencil
    axes: tuple[Axis, ...]
    at: Subscripts
    formula: Formula
    weights: Value | None
    """Packed as `[*window, channels]`."""
    result: Tile
    epilogue: Map
    lanes: Lanes | None = None
    run: Variable | None = None
    pixels: int = 1
    """This many neighbours along `run` are computed together, and share their reads."""


@dataclass(frozen=True, eq=False)
class Transform:
    """One side of Winograd's algorithm, for some tiles of the image and some channels.

    Without an epilogue it turns the convolution's input into `points`, which is `[points, tiles, channels]`. With
    one it turns `points` into the convolution's result, `at` the variables that the epilogue's axes name.
    """

    convolution: Product
    outputs: int
    """The side of an output tile."""
    group: Index
    tiles: Axis
    channels: Axis
    points: Tile
    formula: Formula
    operand: Value | None = None
    result: Tile | None = None
    epilogue: Map | None = None


@dataclass(frozen=True, eq=False)
class Shift:
    """Moves part of a tile to its start, to keep what one point of the grid shares with the next."""

    tile: Tile
    distance: int
    count: Index
    """Both are in elements."""


@dataclass(frozen=True, eq=False)
class Part:
    """A map that has some of the grid's points to itself. It counts them with variables of its own."""

    position: Index
    """Among its points. It does nothing where this is outside them."""
    counters: tuple[Variable, ...]
    map: Map


@dataclass(frozen=True, eq=False)
class Skip:
    """Ends this turn of the loop that it stands in, if the flag's one element is above 0."""

    flag: Tile


@dataclass(frozen=True)
class Carried:
    tile: Tile
    initial: float


@dataclass(frozen=True, eq=False)
class For:
    counter: Index
    """A variable, or 0 for a single turn."""
    body: tuple[Statement, ...]
    carried: tuple[Carried, ...] = ()

    @property
    def variable(self) -> Variable | None:
        return next(iter(variables_in(self.counter)), None)


Operation: TypeAlias = Map | Reduce | Scan | Dot | Window | Transform | Shift | Skip | Part
Statement: TypeAlias = Operation | For
Root: TypeAlias = Reduce | Scan | Dot | Window | Transform
"""The operations that have a result of their own, which an epilogue takes."""


@dataclass(frozen=True, eq=False)
class Grid:
    counters: tuple[Index, ...]
    """Variables, or 0 where there is one block. A team takes neighbouring points, so reuse along the last."""
    body: tuple[Statement, ...]
    follows: Variable | None = None
    """1 if the team's last point was the one before this along the last counter that moves, and otherwise 0."""
    config: object = None
    has_idle_operations: bool = False
    """Whether an operation may cover nothing at some points. A team then cannot count on what its last one staged."""

    @property
    def variables(self) -> list[Variable]:
        return [leaf for counter in self.counters for leaf in variables_in(counter)]

    @property
    def points(self) -> index.Dimension:
        return index.product(variable.extent for variable in self.variables)


TileProgram: TypeAlias = tuple[Grid, ...]


def variables_in(subscript: Index) -> frozenset[Variable]:
    return frozenset(leaf for leaf in index.leaves(subscript) if isinstance(leaf, Variable))


def lane_axis(axes: Iterable[Axis], lanes: Lanes | None) -> Axis | None:
    """The axis along which the lanes lie, if it is one of these."""
    return next((axis for axis in axes if lanes and axis.variable == lanes.variable), None)


def in_registers(name: str, dtype: DType, axes: tuple[Axis, ...]) -> Tile:
    """The result of an operation, which only its epilogue sees."""
    return Tile(name, dtype.arithmetic, tuple(axis.range.most for axis in axes), Place.REGISTERS)


def operations(body: tuple[Statement, ...]) -> Iterator[Operation]:
    for statement in body:
        if isinstance(statement, For):
            yield from operations(statement.body)
        else:
            yield statement


def configured(grid: Grid, configure: Callable[[Operation], Operation], config: object = None) -> Grid:
    """The grid with a target's choices added to it, and to each operation in order."""

    def visit(body: tuple[Statement, ...]) -> tuple[Statement, ...]:
        return tuple(
            replace(statement, body=visit(statement.body)) if isinstance(statement, For) else configure(statement)
            for statement in body
        )

    return replace(grid, body=visit(grid.body), config=config)


def epilogues(operation: Operation) -> tuple[Map, ...]:
    if isinstance(operation, Dot):
        return operation.epilogues
    return (operation.epilogue,) if isinstance(operation, Root) and operation.epilogue else ()


def tiles_read(operation: Operation) -> list[Tile]:
    """With those that its epilogues read."""
    if isinstance(operation, Shift):
        return [operation.tile]
    if isinstance(operation, Skip):
        return [operation.flag]
    if isinstance(operation, Part):
        return tiles_read(operation.map)
    own = [operation.points] if isinstance(operation, Transform) and operation.epilogue else []
    return [*own, *(tile for part in (operation, *epilogues(operation)) for tile in part.formula.tiles)]


def tiles_written(operation: Operation) -> list[Tile]:
    match operation:
        case Shift(tile):
            return [tile]
        case Map(stores=stores) | Part(map=Map(stores=stores)):
            return [store.tile for store in stores]
        case Transform(points=points, epilogue=None):
            return [points]
    kept = operation.keeps if isinstance(operation, Reduce) else ()
    return [store.tile for store in (*kept, *(store for part in epilogues(operation) for store in part.stores))]


def tiles_written_in(body: tuple[Statement, ...]) -> list[Tile]:
    """Each once, in the order of their first writes."""
    return list(dict.fromkeys(target for operation in operations(body) for target in tiles_written(operation)))


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.range.most for axis in axes)
