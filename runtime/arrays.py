"""Reads a caller's tensor as a NumPy array, in place."""

import ctypes
from ctypes import c_char_p, c_int32, c_uint8, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import PackageError
from .manifest import numpy_type

_UNSIGNED, _BFLOAT = 1, 4
"""Of DLPack's type codes."""


class _Tensor(ctypes.Structure):
    """The start of dlpack.h's `DLTensor`, with which `DLManagedTensor` starts too."""

    _fields_ = (("data", c_void_p), ("device", c_int32 * 2), ("rank", c_int32), ("code", c_uint8), ("bits", c_uint8))


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Relabelling:
    """NumPy cannot import bfloat16, so this producer shows another's tensors of that type to it as uint16."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.relabelled: _Tensor | None = None

    def __dlpack__(self, **options: Any) -> Any:
        # Held so that the tensor's description outlives an import that fails.
        self._capsule = self._producer.__dlpack__(**options)
        name = _capsule_name(self._capsule)
        address = _capsule_pointer(self._capsule, name)
        is_versioned = name == b"dltensor_versioned"
        tensor = _VersionedTensor.from_address(address).tensor if is_versioned else _Tensor.from_address(address)
        if (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.relabelled = _UNSIGNED, tensor
        return self._capsule


def _from_dlpack(producer: Any) -> NDArray[Any]:
    # PyTorch negates some views lazily, as in `z.conj().imag`, and exports them with the wrong sign.
    relabelling = _Relabelling(producer.resolve_neg() if hasattr(producer, "resolve_neg") else producer)
    try:
        array: NDArray[Any] = np.from_dlpack(relabelling)
    finally:
        # A producer may hand out the same description again.
        if relabelling.relabelled is not None:
            relabelling.relabelled.code = _BFLOAT
    return array if relabelling.relabelled is None else array.view(numpy_type("bf16"))


def as_array(what: str, value: Any) -> NDArray[Any]:
    """`value` is a DLPack producer, or anything that NumPy takes. `what` names it in an error."""
    try:
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = _from_dlpack(value) if is_foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise PackageError(f"{what} cannot be read as an array in host memory: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
