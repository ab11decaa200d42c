"""Where a `weight` gets its values: from a file, or from a seed."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sketchfuse.ir.arguments import suggestion
from sketchfuse.ir.errors import UserError, require
from sketchfuse.ir.types import Array, DType, TensorType, shape_text

from ..array_files import read_numpy, read_safetensors

_CHUNK = 1 << 18


def read_weights(path: Path) -> Mapping[str, Array]:
    kind = path.suffix.lower()
    if kind not in (".safetensors", ".npz"):
        raise UserError(f"{path}: weights must be a .safetensors or .npz file; pickles, such as .pt, are never opened")
    weights = read_safetensors(path) if kind == ".safetensors" else read_numpy(path)
    if not isinstance(weights, Mapping):
        raise UserError(f"{path} holds one array with no name; write the weights with numpy.savez")
    return weights


def stored_weight(weights: Mapping[str, Array], name: str, type: TensorType) -> Array:
    """A stored array as the declared type. Floats convert among themselves, and integers where they fit."""
    if name not in weights:
        raise UserError(f"the weights file has no {name!r}{suggestion(name, weights)}")
    stored = weights[name]
    dtype = DType.of(stored.dtype.newbyteorder("="))
    problem = f"{name!r} is {dtype}{shape_text(stored.shape)} in the weights file"
    require(stored.shape == type.shape and dtype.is_float == type.dtype.is_float, f"{problem}, not {type}")
    with np.errstate(over="ignore"):
        array = np.asarray(stored, type.dtype.numpy, order="C")
    if dtype != type.dtype:
        kept = np.isfinite(array) == np.isfinite(stored) if dtype.is_float else array == stored
        require(kept.all(), f"{problem}, with values that {type.dtype} cannot hold")
    return array


def fill_seeded(array: Array, name: str, seed: int = 0, scale: float = 1.0, mean: float = 0.0) -> None:
    """Fill with uniform values that depend only on these arguments.

    The spread is He's, which keeps the size of activations steady through layers with ReLU. The values come
    from PCG64's raw bits, since NumPy promises that stream, but not its distributions, across releases.
    """
    reach = scale * (math.sqrt(6 / max(math.prod(array.shape[1:]), 1)) if array.ndim > 1 else 0.1)
    bits = np.random.PCG64(int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()))
    flat = array.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        part = flat[start : start + _CHUNK]
        with np.errstate(over="ignore", invalid="ignore"):
            top_24_bits = bits.random_raw(part.size) >> 40
            part[:] = top_24_bits.astype(np.float64) * (reach / (1 << 23)) + (mean - reach)
