"""Reads PyTorch's programs, through its own ONNX exporter. PyTorch is optional, and only this folder imports it."""

from collections.abc import Iterator
from contextlib import contextmanager

from sketchfuse.ir.errors import UserError


@contextmanager
def needing_pytorch() -> Iterator[None]:
    """For importing this folder's modules."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"reading PyTorch's programs needs {error.name}; run `pip install torch onnxscript`") from None
