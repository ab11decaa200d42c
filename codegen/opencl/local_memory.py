"""Lays out a work-group's local memory, as a stack for each element type.

An operation's own working memory starts at the top. The tiles that it writes overlay that, but for what it still
needs while it writes them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from sketchfuse.ir.types import DType

from ..tile import operations as tile
from ..tile.operations import Place, Tile
from .configs import AnyTiling, RowSharing, Teams, WarpTiling, in_quads


@dataclass(frozen=True)
class Demand:
    """Of one operation, in elements."""

    owner: object
    dtype: DType
    working: int = 0
    while_writing: int = 0
    """The part of its working memory that it still needs while it writes its tiles."""
    tiles: tuple[Tile, ...] = ()


@dataclass(frozen=True)
class Layout:
    offsets: Mapping[object, int]
    """Of each tile, and of each operation's working memory."""
    sizes: Mapping[DType, int]

    @property
    def bytes(self) -> int:
        return sum(dtype.size * size for dtype, size in self.sizes.items())


def lay_out(demands: Iterable[Demand]) -> Layout:
    offsets: dict[object, int] = {}
    tops: Counter[DType] = Counter()
    sizes: Counter[DType] = Counter()
    for demand in demands:
        offsets[demand.owner] = tops[demand.dtype]
        sizes[demand.dtype] = max(sizes[demand.dtype], tops[demand.dtype] + in_quads(demand.working))
        new = [target for target in demand.tiles if target not in offsets]
        if any(target.dtype == demand.dtype for target in new):
            tops[demand.dtype] += in_quads(demand.while_writing)
        for target in new:
            offsets[target] = tops[target.dtype]
            tops[target.dtype] += in_quads(target.elements)
        sizes |= tops
    return Layout(offsets, {dtype: size for dtype, size in sizes.items() if size})


def demands_of(body: tuple[tile.Statement, ...], teams: Teams) -> Iterator[Demand]:
    for statement in body:
        if isinstance(statement, tile.For):
            # What outlives a turn must not lie where the next one works. A loop that carries nothing fills its tiles.
            lasting = [carried.tile for carried in statement.carried] or tile.tiles_written_in(statement.body)
            yield Demand(statement, DType.F32, tiles=_in_scratch(lasting))
            yield from demands_of(statement.body, teams)
            continue
        written = _in_scratch(tile.tiles_written(statement))
        if isinstance(statement, tile.Dot):
            config = statement.config
            assert isinstance(config, AnyTiling)
            # Tensor cores see cells, whatever those hold.
            dtype = DType.F32 if isinstance(config, WarpTiling) else statement.result.dtype
            yield Demand(statement, dtype, config.local_elements, config.partial_elements, written)
        elif isinstance(statement, tile.Reduce) and members_of(statement, teams) > 1:
            partials = teams.size * teams.count * lanes_across(statement)
            yield Demand(statement, statement.result.dtype, partials, partials, written)
        else:
            yield Demand(statement, DType.F32, tiles=written)


def members_of(reduce: tile.Reduce, teams: Teams) -> int:
    return reduce.config.members if isinstance(reduce.config, RowSharing) else teams.size


def lanes_across(reduce: tile.Reduce) -> int:
    """How many rows a vector holds."""
    return reduce.lanes.width if reduce.lanes and not reduce.has_lanes_along_rows else 1


def _in_scratch(tiles: Iterable[Tile]) -> tuple[Tile, ...]:
    return tuple(dict.fromkeys(target for target in tiles if target.place is Place.SCRATCH))
