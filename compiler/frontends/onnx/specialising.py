"""Turns the inputs whose values decide a shape or an axis into constants."""

from collections.abc import Mapping

import onnx

from sketchfuse.ir.types import Array

from ..bindings import Bindings
from .reader import read_onnx
from .refusals import UnsupportedModel
from .tensors import write_tensor


def specialise(
    model: onnx.ModelProto, inputs: Mapping[str, Array], data_bound: int | None = None
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A model that can be compiled for these inputs' shapes, and the inputs that it still takes."""
    remaining = dict(inputs)
    while True:
        try:
            read_onnx(model, Bindings({name: array.shape for name, array in remaining.items()}, data_bound=data_bound))
        except UnsupportedModel as error:
            deciding = sorted({name for refusal in error.refusals for name in refusal.deciding_inputs})
            if not deciding:
                raise
            original, model = model, onnx.ModelProto()
            model.CopyFrom(original)
            model.graph.initializer.extend(write_tensor(remaining.pop(name), name) for name in deciding)
        else:
            return model, remaining
