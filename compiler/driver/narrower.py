"""The variants that a package gets unasked, for sizes that kernels for a whole range serve badly."""

from collections.abc import Sequence
from dataclasses import replace

from sketchfuse.ir import index, ops
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.index import Dimension, Symbol

from ..passes.decompose import decompose

SMALL_SHARE = 4
"""The small end of a range stops at its largest size divided by this."""
FEWEST_PIXELS = 64
"""Along a side. If the small end stops short of this, the whole range is small."""


def narrower_sizes(graph: Graph) -> dict[str, Dimension]:
    """Those of a variant that is tried first. Empty if none is worth building."""
    return _single_steps(graph) or _small_images(graph)


def _single_steps(graph: Graph) -> dict[str, Dimension]:
    """The ranges by which the state grows, each at the size of a single step."""
    outputs = list(graph.outputs.values())
    growing = {
        index.symbol_named_by(outputs[state.output].shape[state.axis] - graph.inputs[state.input].shape[state.axis])
        for state in graph.state
        if state.axis is not None
    }
    return {symbol.name: 1 for symbol in graph.symbols if symbol in growing and 1 in symbol.sizes}


def _small_images(graph: Graph) -> dict[str, Dimension]:
    """The small ends of the wide ranges that convolutions slide over.

    Kernels are scheduled for the middle of a range. In a small image the late layers have only a few pixels, for which
    Winograd's larger weights take longer to read than its arithmetic saves.
    """
    wide = {symbol: small for symbol in graph.symbols if (small := _small_end(symbol))}
    nodes = decompose(graph).nodes if wide else ()
    images = (node.output for node in nodes if isinstance(node.operator, ops.Convolve) and node.output.rank > 3)
    open_images = (image for image in images if all(map(index.symbols, image.shape[2:])))
    sliding = index.symbols(*(side for image in open_images for side in image.shape[2:]))
    return {symbol.name: wide[symbol].dimension for symbol in sliding if symbol in wide}


def _small_end(symbol: Symbol) -> Symbol | None:
    """Priced below its middle, since a run that is smaller than its kernels expect loses more than a larger one."""
    high = symbol.high // SMALL_SHARE
    is_wide = high > symbol.low and high * symbol.step >= FEWEST_PIXELS
    return replace(symbol, high=high, priced_at=max(index.ceiling_divide(high, 2), symbol.low)) if is_wide else None


def is_part_of_a_range(graph: Graph, others: Sequence[Graph]) -> bool:
    """Whether another variant has the same ranges, but wider."""
    names = [symbol.name for symbol in graph.symbols]
    return any(
        [symbol.name for symbol in other.symbols] == names
        and any(own.high < wider.high for own, wider in zip(graph.symbols, other.symbols, strict=True))
        for other in others
    )
