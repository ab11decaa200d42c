"""ONNX's element types and stored tensors."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import SparseTensorProto, TensorProto

from sketchfuse.ir.errors import UserError, require
from sketchfuse.ir.types import Array, DType, TensorType

from ...system.limits import checked_type
from .files import text
from .refusals import Unsupported

# Before 1.19, onnx does not know ml_dtypes' types, and gives their bits in types of its own.
_ML_DTYPES = {DType.BF16: TensorProto.BFLOAT16, DType.I4: TensorProto.INT4, DType.U4: TensorProto.UINT4}
TYPE_CODES: dict[DType, int] = {
    dtype: _ML_DTYPES.get(dtype) or onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DType
}
ELEMENT_TYPES = {code: dtype for dtype, code in TYPE_CODES.items()}


def element_type(code: int) -> DType:
    if code not in ELEMENT_TYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise Unsupported(f"elements of type {name} are not supported")
    return ELEMENT_TYPES[code]


def read_tensor(tensor: TensorProto | SparseTensorProto, model_path: Path | None) -> Array:
    if isinstance(tensor, SparseTensorProto):
        return _densify(tensor, model_path)
    dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
    _check_stored(dtype, shape)
    try:
        if dtype.is_nibble:
            array = _read_nibbles(tensor, math.prod(shape), model_path).view(dtype.numpy).reshape(shape)
        elif tensor.data_location == TensorProto.EXTERNAL:
            array = _read_external(tensor, dtype, shape, model_path)
        elif tensor.HasField("raw_data"):
            array = np.frombuffer(tensor.raw_data, dtype.numpy).reshape(shape)
        else:
            array = onnx.numpy_helper.to_array(tensor).view(dtype.numpy)
    except (ValueError, OverflowError) as error:
        raise UserError(
            f"tensor {text(tensor.name)!r} does not hold {TensorType(dtype, shape)}: it is damaged"
        ) from error
    return array.view(np.uint8) != 0 if dtype == DType.BOOL and array.ndim else array


def write_tensor(array: Array, name: str) -> TensorProto:
    dtype, content = DType.of(array.dtype), array.tobytes()
    if dtype.is_nibble:
        codes = np.frombuffer(content + bytes(len(content) % 2), np.uint8) & 15
        content = (codes[0::2] | codes[1::2] << 4).tobytes()
    return TensorProto(name=name, data_type=TYPE_CODES[dtype], dims=array.shape, raw_data=content)


def _read_nibbles(tensor: TensorProto, count: int, model_path: Path | None) -> Array:
    """ONNX keeps two in a byte, the first in its low bits. This gives each a byte."""
    size = (count + 1) // 2
    if tensor.data_location == TensorProto.EXTERNAL:
        pairs = _read_external(tensor, DType.U8, (size,), model_path)
    elif tensor.HasField("raw_data"):
        pairs = np.frombuffer(tensor.raw_data, np.uint8)
    else:
        pairs = np.array(tensor.int32_data).astype(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(2 * size)[:count]


def _check_stored(dtype: DType, shape: Sequence[int]) -> None:
    require(min(shape, default=0) >= 0, "a stored tensor has a negative size")
    checked_type(TensorType(dtype, tuple(shape)))


def _densify(tensor: SparseTensorProto, model_path: Path | None) -> Array:
    values, places = read_tensor(tensor.values, model_path), read_tensor(tensor.indices, model_path)
    _check_stored(DType.of(values.dtype), tensor.dims)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    try:
        dense.reshape(-1)[np.ravel_multi_index(tuple(places.T), dense.shape) if places.ndim == 2 else places] = values
    except (IndexError, TypeError, ValueError) as error:
        raise UserError(f"sparse tensor {text(tensor.values.name)!r} has indices that do not fit it") from error
    return dense


def _read_external(tensor: TensorProto, dtype: DType, shape: tuple[int, ...], model_path: Path | None) -> Array:
    fields = {text(entry.key): text(entry.value) for entry in tensor.external_data}
    location, offset, count = fields.get("location", ""), int(fields.get("offset") or 0), math.prod(shape)
    subject = f"tensor {text(tensor.name)!r} is kept in the external data file {location!r}"
    if model_path is None:
        raise UserError(f"{subject}; pass the model's path, or load its external data first")
    path = Path(os.path.realpath(model_path.parent / location))
    # Download caches link a model and its data into one store, so the folder behind the model's link counts too.
    if not any(map(path.is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent))):
        raise UserError(f"{subject}, which is outside the model's folder; save the model with its data beside it")
    if offset < 0 or int(fields.get("length") or count * dtype.size) < count * dtype.size:
        raise ValueError("the external range does not cover the tensor")
    try:
        if not path.is_file():
            raise UserError(f"{subject}, which is missing; put it in {model_path.parent.absolute()}")
        if path.stat().st_size < offset + count * dtype.size:
            raise UserError(f"{subject}, which is truncated or a Git LFS pointer; download it again")
        return np.fromfile(path, dtype.numpy, count, offset=offset).reshape(shape)
    except OSError as error:
        raise UserError(f"{subject}, which cannot be read: {error.strerror}") from error
