"""Small ONNX models, written as Python expressions."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 23


@dataclass(frozen=True, eq=False)
class Call:
    operator: str
    operands: tuple[Tensor, ...]
    attributes: dict = field(default_factory=dict)
    results: int = 1


@dataclass(frozen=True, eq=False)
class Tensor:
    source: Call | np.ndarray | onnx.ValueInfoProto
    """The operator that gives it, its constant value, or its declaration as an input."""
    number: int = 0
    """Which of the operator's results it is."""

    def __add__(self, other):
        return call("Add", self, other)

    def __sub__(self, other):
        return call("Sub", self, other)

    def __mul__(self, other):
        return call("Mul", self, other)

    def __truediv__(self, other):
        return call("Div", self, other)

    def __matmul__(self, other):
        return call("MatMul", self, other)

    def __neg__(self):
        return call("Neg", self)

    def reshape(self, *shape):
        return call("Reshape", self, shape)

    def transpose(self, *order):
        return call("Transpose", self, perm=order)

    def narrow(self, axis, start, length):
        return call("Slice", self, (start,), (start + length,), (axis,))

    def split(self, parts, axis):
        source = Call("Split", (self,), {"axis": axis, "num_outputs": parts}, parts)
        return [Tensor(source, number) for number in range(parts)]


def argument(name, *shape, dtype=np.float32):
    return Tensor(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))


def call(operator, *operands, **attributes):
    """A number stands for a float32 constant, and a tuple for one of int64."""

    def as_tensor(operand):
        if isinstance(operand, Tensor):
            return operand
        if isinstance(operand, np.ndarray):
            return Tensor(operand)
        return Tensor(np.array(operand, np.int64 if isinstance(operand, tuple) else np.float32))

    return Tensor(Call(operator, tuple(map(as_tensor, operands)), attributes))


def to_model(name, results):
    nodes, inputs, constants = [], [], []
    names = {}

    def visit(tensor):
        source = tensor.source
        if id(source) not in names:
            names[id(source)] = define(source)
        return names[id(source)][tensor.number]

    def define(source):
        if isinstance(source, onnx.ValueInfoProto):
            inputs.append(source)
            return [source.name]
        if isinstance(source, np.ndarray):
            constants.append(numpy_helper.from_array(source, f"constant{len(constants)}"))
            return [constants[-1].name]
        operands = list(map(visit, source.operands))
        stem = f"{source.operator.lower()}{len(nodes)}"
        outputs = [stem] if source.results == 1 else [f"{stem}_{number}" for number in range(source.results)]
        nodes.append(helper.make_node(source.operator, operands, outputs, stem, **source.attributes))
        return outputs

    outputs = [helper.make_empty_tensor_value_info(visit(result)) for result in results]
    graph = helper.make_graph(nodes, name, inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)
