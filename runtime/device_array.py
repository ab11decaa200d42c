"""Arrays that stay on an OpenCL device between runs."""

import math
import os
from contextlib import ExitStack
from ctypes import CDLL, byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import as_array
from .errors import PackageError
from .library import Instance, when_collected
from .opencl import check, check_process, driver, query

_QUEUE_CONTEXT = 0x1090
_READ_WRITE = c_uint64(1)


class DeviceArray:
    """A dense array in an OpenCL buffer, from `Model.to_device` or `Model.enqueue`."""

    def __init__(self, instance: Instance, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self._largest_shape = shape
        """What the buffer has room for. A run may leave less in it, where a size depends on data."""
        self._instance = instance
        self._makers: frozenset[Instance] = frozenset()
        """The instances whose runs led to the contents. Any of them may have met an index out of range."""
        self._queue = c_void_p(instance.ask("queue", c_void_p))
        library = driver()
        if not self._queue or library is None:
            raise PackageError("this package runs on the CPU; compile it with --target opencl")
        self._driver = library
        check_process()
        context = c_void_p(query(library.clGetCommandQueueInfo, self._queue, _QUEUE_CONTEXT, "NUMBER"))
        create, code = library["clCreateBuffer"], c_int()
        create.restype = c_void_p
        size = c_size_t(math.prod(shape) * dtype.itemsize or 1)
        self.buffer: int = create(context, _READ_WRITE, size, None, byref(code))
        """The `cl_mem`, for use with other OpenCL code."""
        check(code.value, "creating a buffer")
        when_collected(self, _release, library, self.buffer, os.getpid())

    def numpy(self) -> NDArray[Any]:
        """Waits for queued runs, and copies the array to the host."""
        # Each one is asked, so that no fault is left over to be blamed on a later run.
        with ExitStack() as finishing:
            for instance in self._makers:
                finishing.callback(instance.library.call, "finish", instance.handle)
        array = np.empty(self.shape, self.dtype)
        self._transfer(self._driver.clEnqueueReadBuffer, array)
        return array

    def write(self, array: Any) -> None:
        """Replaces the contents, after the runs that are already queued."""
        array = as_array("the array", array)
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise PackageError(f"cannot write {array.dtype}{list(array.shape)} to {self.dtype}{list(self.shape)}")
        self._transfer(self._driver.clEnqueueWriteBuffer, np.ascontiguousarray(array))
        self._makers = frozenset()

    def _transfer(self, function: Any, array: NDArray[Any]) -> None:
        check_process()
        if array.nbytes:
            place = (c_size_t(0), c_size_t(array.nbytes), c_void_p(array.ctypes.data))
            check(function(self._queue, c_void_p(self.buffer), True, *place, 0, None, None), "copying an array")


def _release(library: CDLL, buffer: int, process: int) -> None:
    if process == os.getpid():
        library.clReleaseMemObject(c_void_p(buffer))
