"""Reads and sets the state that an instance keeps. It mirrors c/kept.c."""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import as_array
from .errors import PackageError, listed, shape_text
from .library import Instance, shape_pointers
from .manifest import Tensor


def read_state(instance: Instance, tensors: Mapping[str, Tensor]) -> dict[str, NDArray[Any]]:
    """No run may come between the calls that this makes."""
    arrays = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        shape = (ctypes.c_int64 * len(tensor.shape))()
        arguments = instance.handle, ctypes.c_size_t(number), shape
        instance.library.call("get_state", *arguments, None)
        arrays[name] = array = np.empty(tuple(shape), tensor.dtype)
        instance.library.call("get_state", *arguments, ctypes.c_void_p(array.ctypes.data))
    return arrays


def write_state(instance: Instance, tensors: Mapping[str, Tensor], given: Mapping[str, Any]) -> None:
    has = f"the package's state has {listed(tensors)}" if tensors else "the package was compiled without --state"
    if not isinstance(given, Mapping):
        raise PackageError(f"pass the state as a dict from name to array; {has}")
    if unknown := [name for name in given if name not in tensors]:
        raise PackageError(f"unknown state {listed(unknown)}; {has}")
    if not given:
        return
    whole = given if len(given) == len(tensors) else {**read_state(instance, tensors), **given}
    arrays = []
    for name, tensor in tensors.items():
        array = as_array(f"state '{name}'", whole[name])
        if (array.dtype, array.ndim) != (tensor.dtype, len(tensor.shape)):
            wanted = f"{tensor.dtype}{shape_text(tensor.shape)}"
            raise PackageError(f"state '{name}' is {array.dtype}{list(array.shape)}, but the package keeps {wanted}")
        arrays.append(np.require(array, requirements="C"))
    addresses = struct.pack(f"{len(arrays)}P", *(array.ctypes.data for array in arrays))
    instance.library.call("set_state", instance.handle, shape_pointers([array.shape for array in arrays]), addresses)
