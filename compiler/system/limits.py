"""What any model may ask for, whichever way it is read. docs/limits.md has these and each frontend's own."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

from sketchfuse.ir import index
from sketchfuse.ir.errors import UserError, require
from sketchfuse.ir.types import TensorType

from .memory import shortage, tightest_limit

RANK = 16
TENSOR_BYTES = 1 << 40
"""Far above any memory, since a fused tensor is never stored."""


def checked_type(type: TensorType) -> TensorType:
    require(type.rank <= RANK, f"a tensor of rank {type.rank} is past the limit of {RANK} axes")
    # An empty tensor's other extents must stay sane too.
    size = math.prod(max(index.largest(extent), 1) for extent in type.shape) * type.dtype.size
    if size > TENSOR_BYTES:
        raise UserError(f"a tensor of {type} is past the limit of {TENSOR_BYTES >> 40} TiB")
    return type


def require_memory(needed: int, what: str, remedy: str = "use smaller shapes") -> None:
    """Refuse work that cannot fit. Linux would promise the memory, and kill a process once it was touched."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = tightest_limit()
    most = min(installed, limit.bytes) if limit else installed
    if needed > most:
        raise UserError(f"{what} needs {needed / 2**30:.1f} GiB of memory, but there are {most / 2**30:.1f}; {remedy}")


@contextmanager
def memory_blamed() -> Iterator[None]:
    """An error that a lack of memory explains is the environment's fault, and no bug of the compiler."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if message := shortage(error):
            raise UserError(message) from error
        raise
