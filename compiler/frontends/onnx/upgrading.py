"""Brings a model of an opset before the oldest that we read up to that one, through the onnx library."""

from collections.abc import Mapping

import onnx
import onnx.version_converter

from sketchfuse.ir import index
from sketchfuse.ir.types import Shape

from .files import text
from .limits import OLDEST_OPSET
from .schemas import is_too_old, opsets_of


def upgraded(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> onnx.ModelProto:
    """The model as it is if it needs no change, or if the converter gives up and leaves old nodes to be refused.

    Broadcasting had other rules then, so the converter needs to be told the inputs' shapes.
    """
    opset = opsets_of(model.opset_import).get("", OLDEST_OPSET)
    if opset < 1 or not any(is_too_old(text(node.op_type), opset) for node in model.graph.node):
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
        return onnx.version_converter.convert_version(_aligned_to_the_end(shaped), OLDEST_OPSET)
    except (
        RuntimeError,
        ValueError,
        IndexError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ):
        return model


def _aligned_to_the_end(model: onnx.ModelProto) -> onnx.ModelProto:
    """An operand could once broadcast from any `axis`, and PRelu's slopes went with the channels.

    The converter takes the first only where NumPy's rule holds too, and does not know the second.
    """
    graph = onnx.shape_inference.infer_shapes(model).graph
    shaped = (
        tensor
        for tensor in (*graph.input, *graph.value_info, *graph.output)
        if tensor.type.tensor_type.HasField("shape")
    )
    ranks = {tensor.name: len(tensor.type.tensor_type.shape.dim) for tensor in shaped}
    for position, node in reversed(list(enumerate(model.graph.node))):
        settings = {attribute.name: attribute for attribute in node.attribute}
        has_axis = {"broadcast", "axis"} <= settings.keys()
        if not (has_axis or node.op_type == "PRelu") or len(node.input) != 2 or not set(node.input) <= ranks.keys():
            continue
        whole, part = (ranks[name] for name in node.input)
        first = settings["axis"].i % max(whole, 1) if has_axis else 1 if part == 1 else whole - part
        if axes := list(range(part, whole - first)):
            operand, node.input[1] = node.input[1], f"{node.output[0]}/aligned"
            if has_axis:
                node.attribute.remove(settings["axis"])
            model.graph.node.insert(position, onnx.helper.make_node("Unsqueeze", [operand], [node.input[1]], axes=axes))
    return model
