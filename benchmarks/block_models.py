"""The blocks on which fusing compilers are usually judged, spelled as exporters spell them."""

import functools
import math
import operator
import zlib

import numpy as np
from onnx import helper

from .expressions import Tensor, argument, call, to_model

BLOCKS = {}
"""Each takes a source of weights, and gives its result or a list of them."""


def block(function):
    BLOCKS[function.__name__] = function
    return function


def model_of(name):
    results = BLOCKS[name](Weights(name))
    return to_model(name, [results] if isinstance(results, Tensor) else results)


def inputs_of(model):
    generator, inputs = np.random.default_rng(1), {}
    for value in model.graph.input:
        shape = [extent.dim_value for extent in value.type.tensor_type.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if dtype == np.bool_:
            inputs[value.name] = generator.random(shape, np.float32) < 0.9
        elif dtype == np.int64:
            inputs[value.name] = generator.integers(0, FEWEST_CLASSES, shape)
        else:
            inputs[value.name] = generator.standard_normal(shape, np.float32)
    return inputs


FEWEST_CLASSES = 32000


class Weights:
    """Seeded, and scaled so that activations stay near 1."""

    def __init__(self, name):
        self._generator = np.random.default_rng(zlib.crc32(name.encode()))

    def matrix(self, rows, columns):
        return self._normal((rows, columns), rows**-0.5)

    def filters(self, outputs, inputs, side):
        return self._normal((outputs, inputs, side, side), (inputs * side * side) ** -0.5)

    def bias(self, *shape):
        return self._normal(shape, 0.1)

    def gain(self, *shape):
        return 1 + self.bias(*shape)

    def _normal(self, shape, deviation):
        return self._generator.standard_normal(shape, np.float32) * np.float32(deviation)


# Feed-forward layers


def rms_norm(x, gain):
    mean_square = call("ReduceMean", x * x, (-1,))
    return x * call("Reciprocal", call("Sqrt", mean_square + 1e-6)) * gain


def silu(x):
    return x * call("Sigmoid", x)


def gated_layer(weights, tokens, width=1024, hidden=2816):
    x = argument("x", tokens, width)
    gate, up = (x @ weights.matrix(width, hidden) for _ in range(2))
    return (silu(gate) * up) @ weights.matrix(hidden, width)


@block
def rmsnorm_matmul(weights):
    return rms_norm(argument("x", 16, 1024), weights.gain(1024)) @ weights.matrix(1024, 4096)


@block
def swiglu(weights):
    return gated_layer(weights, tokens=128)


@block
def swiglu_decode(weights):
    return gated_layer(weights, tokens=1)


@block
def swiglu_packed(weights):
    gate, up = (argument("x", 128, 1024) @ weights.matrix(1024, 2 * 2816)).split(2, axis=-1)
    return (silu(gate) * up) @ weights.matrix(2816, 1024)


@block
def lora(weights):
    x, down, up = argument("x", 16, 2048), argument("down", 2048, 16), argument("up", 16, 2048)
    return x @ weights.matrix(2048, 2048) + x @ down @ up * 0.01


@block
def lstm_cell(weights):
    x, hidden, cell = (argument(name, 32, 512) for name in ("x", "hidden", "cell"))
    gates = x @ weights.matrix(512, 2048) + hidden @ weights.matrix(512, 2048) + weights.bias(2048)
    admit, keep, candidate, emit = gates.split(4, axis=1)
    cell = call("Sigmoid", keep) * cell + call("Sigmoid", admit) * call("Tanh", candidate)
    return [call("Sigmoid", emit) * call("Tanh", cell), cell]


@block
def bias_dropout_residual_ln(weights):
    shape = (4096, 1024)
    biased = (argument("x", *shape) + weights.bias(1024)) * (1 / 0.9)
    total = call("Where", argument("kept", *shape, dtype=bool), biased, 0) + argument("residual", *shape)
    return [call("LayerNormalization", total, weights.gain(1024), weights.bias(1024)), total]


# Attention


def rotary(x, tokens, depth):
    half = depth // 2
    angles = np.tile(np.arange(tokens)[:, None] / 10000 ** (np.arange(half) / half), 2).astype(np.float32)
    rotated = call("Concat", -x.narrow(-1, half, half), x.narrow(-1, 0, half), axis=-1)
    return x * np.cos(angles) + rotated * np.sin(angles)


def shared_by_heads(x, heads, groups, tokens, depth):
    repeated = call("Expand", call("Unsqueeze", x, (2,)), (1, groups, heads // groups, tokens, depth))
    return repeated.reshape(1, heads, tokens, depth)


def attention(queries, keys, values, depth, mask=None):
    scores = queries @ keys.transpose(0, 1, 3, 2) * (1 / math.sqrt(depth))
    return call("Softmax", scores if mask is None else scores + mask, axis=-1) @ values


def attention_operator(heads, groups, queries, keys, depth, **attributes):
    cache = (argument(name, 1, groups, keys, depth) for name in "kv")
    return call("Attention", argument("q", 1, heads, queries, depth), *cache, **attributes)


@block
def rope_only(_):
    return rotary(argument("x", 1, 32, 1024, 128), 1024, 128)


@block
def rope_gqa_causal(_):
    tokens, heads, groups, depth = 1024, 16, 4, 64

    def by_head(name, count):
        return argument(name, 1, tokens, count, depth).transpose(0, 2, 1, 3)

    queries = rotary(by_head("q", heads), tokens, depth)
    keys = shared_by_heads(rotary(by_head("k", groups), tokens, depth), heads, groups, tokens, depth)
    values = shared_by_heads(by_head("v", groups), heads, groups, tokens, depth)
    mask = np.where(np.tri(tokens, dtype=bool), 0, -np.inf).astype(np.float32)
    return attention(queries, keys, values, depth, mask).transpose(0, 2, 1, 3).reshape(1, tokens, heads * depth)


@block
def attention_op_causal(_):
    return attention_operator(16, 4, 1024, 1024, 64, is_causal=1)


@block
def attention_op_full(_):
    return attention_operator(16, 4, 1024, 1024, 64)


@block
def qk_norm_attention(weights):
    queries, keys = (rms_norm(argument(name, 1, 16, 512, 64), weights.gain(64)) for name in "qk")
    return attention(queries, keys, argument("v", 1, 16, 512, 64), 64)


@block
def decode_mha(_):
    return attention(argument("q", 1, 16, 1, 64), *(argument(name, 1, 16, 8192, 64) for name in "kv"), 64)


@block
def decode_gqa(_):
    cache = (shared_by_heads(argument(name, 1, 8, 8192, 128), 32, 8, 8192, 128) for name in "kv")
    return attention(argument("q", 1, 32, 1, 128), *cache, 128)


@block
def decode_gqa_op(_):
    return attention_operator(32, 8, 1, 8192, 128)


@block
def decode_append(_):
    present = [
        call("Concat", argument(f"past_{name}", 1, 8, 4095, 128), argument(name, 1, 8, 1, 128), axis=2) for name in "kv"
    ]
    cache = (shared_by_heads(tensor, 32, 8, 4096, 128) for tensor in present)
    return [attention(argument("q", 1, 32, 1, 128), *cache, 128), *present]


# Convolutions and norms


def convolve(weights, x, inputs, outputs, side, has_bias=True):
    bias = [weights.bias(outputs)] if has_bias else []
    return call("Conv", x, weights.filters(outputs, inputs, side), *bias, pads=[side // 2] * 4)


def group_norm_silu(weights, x, channels=128, groups=32):
    """PyTorch exports a group norm as an instance norm between two reshapes."""
    unit = np.ones(groups, np.float32)
    normal = call("InstanceNormalization", x.reshape(0, groups, -1), unit, 0 * unit)
    return silu(call("Reshape", normal, call("Shape", x)) * weights.gain(channels, 1, 1) + weights.bias(channels, 1, 1))


@block
def groupnorm_silu_conv(weights):
    return convolve(weights, group_norm_silu(weights, argument("x", 1, 128, 64, 64)), 128, 128, 3)


@block
def conv_groupnorm_silu_conv(weights):
    wide = convolve(weights, argument("x", 1, 4, 128, 128), 4, 128, 1, has_bias=False)
    return convolve(weights, group_norm_silu(weights, wide), 128, 4, 1, has_bias=False)


@block
def diffusion_resblock(weights):
    x = argument("x", 1, 128, 128, 128)
    first = convolve(weights, group_norm_silu(weights, x), 128, 128, 3)
    return x + convolve(weights, group_norm_silu(weights, first), 128, 128, 3)


@block
def squeeze_excite(weights):
    x = argument("x", 8, 256, 56, 56)
    squeezed = call("Relu", convolve(weights, call("GlobalAveragePool", x), 256, 16, 1))
    return x * call("Sigmoid", convolve(weights, squeezed, 16, 256, 1))


# Losses, optimisers and distances


def cross_entropy(logits, rows):
    labels = argument("labels", rows, 1, dtype=np.int64)
    return -call("ReduceMean", call("GatherElements", call("LogSoftmax", logits, axis=-1), labels, axis=1), keepdims=0)


@block
def logsoftmax_xent(_):
    return cross_entropy(argument("logits", 256, 50257), 256)


@block
def linear_xent(weights):
    return cross_entropy(argument("x", 256, 128) @ weights.matrix(128, FEWEST_CLASSES), 256)


@block
def global_sum(_):
    return call("ReduceMean", call("Softplus", argument("x", 4096, 2048) - argument("y", 4096, 2048)), keepdims=0)


@block
def adam_32_tensors(_):
    results = []
    for number, shape in enumerate(8 * [(256, 256), (256,), (1024, 256), (1024,)]):
        parameter, gradient, mean, variance = (argument(f"{name}{number}", *shape) for name in "pgmv")
        mean = mean * 0.9 + gradient * 0.1
        variance = call("Abs", variance) * 0.999 + gradient * gradient * 0.001
        results += [parameter - mean * 1e-3 / (call("Sqrt", variance) + 1e-8), mean, variance]
    return results


@block
def kmeans_matmul(_):
    points, centres = argument("points", 16384, 32), argument("centres", 512, 32)
    distances = call("ReduceSum", points * points, (1,)) - points @ centres.transpose(1, 0) * 2
    return call("ArgMin", distances + call("ReduceSum", centres * centres, (1,), keepdims=0), axis=1, keepdims=0)


@block
def nearest_broadcast(_):
    offsets = argument("points", 4096, 1, 3) - argument("centres", 1, 2048, 3)
    return call("ArgMin", call("ReduceSum", offsets * offsets, (2,), keepdims=0), axis=1, keepdims=0)


# Image filters

HEIGHT, WIDTH = 1080, 1920


def filtered(x, taps, channels=1):
    filters = np.broadcast_to(taps, (channels, 1, *taps.shape)).astype(np.float32)
    return call("Conv", x, filters, group=channels, pads=2 * [side // 2 for side in taps.shape])


def corner_response(x, first_filter, second_filter):
    sobel = np.outer([1, 2, 1], [-1, 0, 1]) / 12
    across, down = first_filter(x, sobel), first_filter(x, sobel.T)
    xx, yy, xy = (second_filter(a * b, np.ones((3, 3))) for a, b in ((across, across), (down, down), (across, down)))
    trace = xx + yy
    return xx * yy - xy * xy - trace * trace * 0.04


@block
def unsharp_mask(_):
    x, binomial = argument("x", 1, 3, HEIGHT, WIDTH), np.array([[1, 4, 6, 4, 1]]) / 16
    detail = x - filtered(filtered(x, binomial, 3), binomial.T, 3)
    return call("Where", call("Less", call("Abs", detail), 0.001), x, x + detail * 3)


@block
def harris(_):
    return corner_response(argument("x", 1, 1, HEIGHT, WIDTH), filtered, filtered)


@block
def harris_slices(_):
    def sum_of_slices(x, taps, margin):
        terms = (
            x.narrow(2, row, HEIGHT - margin).narrow(3, column, WIDTH - margin) * float(tap)
            for (row, column), tap in np.ndenumerate(taps)
            if tap != 0
        )
        return functools.reduce(operator.add, terms)

    filters = (functools.partial(sum_of_slices, margin=margin) for margin in (2, 4))
    return corner_response(argument("x", 1, 1, HEIGHT, WIDTH), *filters)
