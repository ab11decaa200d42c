"""PyTorch's tensors as NumPy's arrays, and back, with no copy."""

from typing import Any

import torch

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.types import Array, DType

_BFLOAT16 = DType.BF16.numpy


def to_numpy(tensor: Any) -> Array:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UserError("it needs gradients, and sketchfuse is for inference; call it under torch.no_grad()")
    if not tensor.is_cpu:
        raise UserError(f"it is on {tensor.device}; move it to the CPU")
    try:
        if tensor.dtype is torch.bfloat16:
            bits: Array = tensor.resolve_neg().view(torch.int16).numpy()
            return bits.view(_BFLOAT16)
        array: Array = tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise UserError(f"it cannot be read as an array: {error}") from None
    return array


def threads() -> int:
    count: int = torch.get_num_threads()
    return count


def from_numpy(array: Array) -> Any:
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(array)
