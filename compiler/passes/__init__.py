"""Functions from a graph to a graph with the same meaning."""

from collections.abc import Callable, Mapping

from sketchfuse.ir.graph import Graph

from .constants import fold_constants, resolve_empty_tensors
from .decompose import decompose
from .diagonals import fold_diagonals
from .rewriting import remove_dead_code
from .scales import fold_scales
from .selections import hoist_selections
from .simplify import nest_concatenations, share_repeats, simplify

Pass = Callable[[Graph], Graph]

REQUIRED: Mapping[str, Pass] = {
    "dead-code": remove_dead_code,
    "decompose": decompose,
    "empty-tensors": resolve_empty_tensors,
    "fold-constants": fold_constants,
}

OPTIONAL: Mapping[str, Pass] = {
    "simplify": simplify,
    "share-repeats": share_repeats,
    "fold-scales": fold_scales,
    "nest-concats": nest_concatenations,
    "hoist-selections": hoist_selections,
    "fold-diagonals": fold_diagonals,
}
