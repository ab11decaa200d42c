"""Memory for the arrays that a run returns."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .arrays import as_array
from .errors import PackageError, listed

Allocator: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]

_ALIGNMENT = 64
_SMALLEST_RECYCLED_BYTES = 64 << 10
"""Below this, malloc has pages at hand."""


class Output(NamedTuple):
    """Of one run. An extent that depends on data is at its bound."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Recycler:
    """Arrays for one output. Once the caller has dropped one, and every view of it, its memory serves the next.

    Fresh pages cost a fault each, which can take longer than the kernel that fills them.
    """

    def __init__(self) -> None:
        self._spare: deque[memoryview] = deque(maxlen=1)

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Allocator:
        is_small = math.prod(shape) * dtype.itemsize < _SMALLEST_RECYCLED_BYTES
        return np.empty if is_small else self._empty

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        elements = math.prod(shape)
        block = self._block(elements * dtype.itemsize)
        flat = np.frombuffer(block, dtype, elements)
        # Every view of the result has this array as its base, and so keeps it alive.
        weakref.finalize(flat, self._spare.append, block).atexit = False
        return flat.reshape(shape)

    def _block(self, size: int) -> memoryview:
        """Of one of four sizes in each octave, so that an output that grows from run to run seldom needs a new one."""
        step = 1 << (size.bit_length() - 3)
        size += -size % step
        try:
            if len(spare := self._spare.pop()) == size:
                return spare
        except IndexError:
            pass
        room = np.empty(size + _ALIGNMENT, np.uint8)
        return room[-room.ctypes.data % _ALIGNMENT :][:size].data


def callers_outputs(
    out: Mapping[str, Any], outputs: Sequence[Output], inputs: Sequence[NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """The arrays of `run(out=)`, once it is sure that a run can write them."""
    types = {name: (shape, dtype) for name, shape, dtype in outputs}
    if not isinstance(out, Mapping):
        raise PackageError(f"pass `out` as a dict from name to array; the package gives {listed(types)}")
    if unknown := [name for name in out if name not in types]:
        raise PackageError(f"unknown output {listed(unknown)}; the package gives {listed(types)}")
    arrays: dict[str, NDArray[Any]] = {}
    for name, value in out.items():
        array, (shape, dtype) = as_array(f"output '{name}'", value), types[name]
        is_copy = array is not value and array.flags.owndata
        if is_copy or (array.shape, array.dtype) != (shape, dtype):
            raise PackageError(f"output '{name}' must be an array of {dtype}{list(shape)}")
        if not array.flags.carray:
            raise PackageError(f"output '{name}' must be writable, aligned and contiguous in row-major order")
        if any(np.may_share_memory(array, other) for other in (*inputs, *arrays.values())):
            raise PackageError(f"output '{name}' must not share memory with an input or another output")
        arrays[name] = array
    return arrays
