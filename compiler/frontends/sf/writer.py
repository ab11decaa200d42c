"""Saves a graph as a `.sf` file, with its large constants beside it."""

from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.printer import external_constants, to_text
from sketchfuse.ir.types import DType

from ...system.files import replacing


def write_sf(graph: Graph, path: str | Path) -> tuple[Path, ...]:
    """Write `path`, and a `.safetensors` file of the same name if one is needed. Returns the files written."""
    path = Path(path)
    if path.suffix.lower() != ".sf":
        raise UserError(f"{path}: the text of a model goes in a file that ends in .sf")
    arrays = {name: np.asarray(array, order="C") for name, array in external_constants(graph).items()}
    # safetensors has no 4-bit integers, and the reader narrows them again.
    arrays |= {name: array.astype(np.int8) for name, array in arrays.items() if DType.of(array.dtype).is_nibble}
    weights = path.with_suffix(".safetensors")
    # Both files are complete before either replaces an earlier one.
    with replacing(path) as text_draft:
        text_draft.write_text(to_text(graph, weights.name), encoding="utf-8")
        if arrays:
            with replacing(weights) as weights_draft:
                weights_draft.write_bytes(safetensors.numpy.save(arrays))
    return (path, weights) if arrays else (path,)
