"""Brings a model of an opset before the oldest that we read up to that one, through the onnx library."""

from collections.abc import Mapping

import onnx
import onnx.version_converter

from sketchfuse.ir import index
from sketchfuse.ir.types import Shape

from .files import text
from .limits import OLDEST_OPSET
from .schemas import opsets_of


def upgraded(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> onnx.ModelProto:
    """The model as it is if it needs no change, or if the converter gives up and leaves old nodes to be refused.

    Broadcasting had other rules then, so the converter needs to be told the inputs' shapes.
    """
    if not 1 <= opsets_of(model.opset_import).get("", OLDEST_OPSET) < OLDEST_OPSET:
        return model
    shaped = onnx.ModelProto()
    shaped.CopyFrom(model)
    for declared in shaped.graph.input:
        if text(declared.name) in shapes:
            extents = list(map(index.largest, shapes[text(declared.name)]))
            declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(declared.type.tensor_type.elem_type, extents))
    # The converter takes the shapes of weights from the inputs, among which models of that time listed them.
    listed = {declared.name for declared in shaped.graph.input}
    for weight in shaped.graph.initializer:
        if weight.name not in listed:
            shaped.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    del shaped.graph.value_info[:]
    for output in shaped.graph.output:
        output.type.tensor_type.ClearField("shape")
    try:
        return onnx.version_converter.convert_version(shaped, OLDEST_OPSET)
    except (
        RuntimeError,
        ValueError,
        IndexError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ):
        return model
