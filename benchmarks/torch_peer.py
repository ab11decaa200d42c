"""A block under `torch.compile`: its ONNX nodes become the PyTorch calls that a user would have written."""

import operator

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from .engines import Engine


def _reduction(function):
    return lambda x, axes=None, keepdims=1: function(x, axes, keepdim=bool(keepdims))


def _slice(x, starts, stops, axes):
    ((start, stop, axis),) = zip(starts, stops, axes, strict=True)
    return x.narrow(axis, start, stop - start)


def _attention(queries, keys, values, is_causal=0):
    return functional.scaled_dot_product_attention(queries, keys, values, is_causal=bool(is_causal), enable_gqa=True)


CALLS = {
    "Abs": torch.abs,
    "Add": operator.add,
    "ArgMin": lambda x, axis, keepdims: x.argmin(axis, bool(keepdims)),
    "Attention": _attention,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": lambda x, filters, bias=None, *, pads, group=1: functional.conv2d(x, filters, bias, 1, pads[:2], 1, group),
    "Div": operator.truediv,
    "Expand": torch.Tensor.expand,
    "GatherElements": lambda x, positions, axis: x.gather(axis, positions),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "InstanceNormalization": lambda x, gain, bias: functional.instance_norm(x, weight=gain, bias=bias),
    "LayerNormalization": lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias),
    "Less": operator.lt,
    "LogSoftmax": lambda x, axis: x.log_softmax(axis),
    "MatMul": operator.matmul,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Reciprocal": torch.reciprocal,
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": lambda x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)]),
    "Shape": lambda x: x.shape,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": lambda x, axis, num_outputs: x.chunk(num_outputs, axis),
    "Sqrt": torch.sqrt,
    "Sub": operator.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: x.unsqueeze(*axes),
    "Where": torch.where,
}


def _traced(model):
    """Weights become buffers, which the compiler may freeze. Numbers and lists of integers stay Python's own."""
    owner, graph = torch.nn.Module(), torch.fx.Graph()
    values = {value.name: graph.placeholder(value.name) for value in model.graph.input}
    for constant in model.graph.initializer:
        array = numpy_helper.to_array(constant)
        if array.ndim == 0 or array.dtype.kind == "i":
            values[constant.name] = array.tolist()
        else:
            owner.register_buffer(constant.name, torch.tensor(array))
            values[constant.name] = graph.get_attr(constant.name)
    for node in model.graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        result = graph.call_function(CALLS[node.op_type], tuple(values[name] for name in node.input), attributes)
        for number, name in enumerate(node.output):
            values[name] = graph.call_function(operator.getitem, (result, number)) if node.output[1:] else result
    graph.output([values[value.name] for value in model.graph.output])
    return torch.fx.GraphModule(owner, graph).eval()


def torch_compile(path, inputs, threads):
    torch.set_num_threads(threads)
    torch.compiler.reset()
    model = onnx.load(path)
    compiled = torch.compile(_traced(model), fullgraph=True, dynamic=False, options={"freezing": True})
    arguments = [torch.from_numpy(inputs[value.name]) for value in model.graph.input]
    names = [value.name for value in model.graph.output]

    def run():
        with torch.no_grad():
            return {name: result.numpy() for name, result in zip(names, compiled(*arguments), strict=True)}

    return Engine(run)
