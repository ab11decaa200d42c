"""The operators of `com.microsoft` that ONNX Runtime's optimisers write. Each is spelled out, for our own fusion."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.composites.normalisations import inverse_rms
from sketchfuse.ir.ops.composites.terms import Term, real
from sketchfuse.ir.types import DType, static

from ...shaping import stacked
from ..call import Call
from ..refusals import Unsupported
from ..vendor import VendorOperator, microsoft_operator
from . import layers
from .attention import by_head
from .layers import matrix_product, swap_last_axes

_ACTIVATIONS: dict[str, Callable[..., Operator]] = {
    "Clip": ops.Clamp,
    "Elu": ops.Elu,
    "HardSigmoid": ops.HardSigmoid,
    "HardSwish": ops.HardSwish,
    "LeakyRelu": ops.LeakyRelu,
    "Relu": ops.Relu,
    "Selu": ops.Selu,
    "Sigmoid": ops.Sigmoid,
    "Softplus": ops.Softplus,
    "Softsign": ops.Softsign,
    "Tanh": ops.Tanh,
    "ThresholdedRelu": ops.ThresholdedRelu,
}


def _sum(terms: Sequence[Term | None]) -> Term:
    first, *others = (real(term.builder, term.value) for term in terms if term)
    return sum(others, first)


def _gelu(approximate: bool, call: Call) -> Term:
    return _sum(call.operands).apply(ops.Gelu(approximate)).cast(call.x.dtype)


def _split_gelu(call: Call) -> Term:
    both = _sum(call.operands)
    half = both.shape[-1] // 2
    return (both.slice(-1, 0, half) * both.slice(-1, half, half).apply(ops.Gelu())).cast(call.x.dtype)


def _activated(call: Call, x: Term, settings: Sequence[float]) -> Term:
    if not call["activation"]:
        return x
    if call["activation"] not in _ACTIVATIONS:
        raise Unsupported(f"the activation {call['activation']!r} is not supported")
    make = _ACTIVATIONS[call["activation"]]
    attribute_count = len(vars(make()))
    return x.apply(make(*settings[:attribute_count]))


def _fused_conv(call: Call) -> Term:
    result = layers.convolution(call, call.x, call.required("W"), call.operand("B"))
    summand = call.operand("Z")
    return _activated(call, result + summand if summand else result, call["activation_params"] or ())


def _fused_gemm(call: Call) -> Term:
    settings = (call[f"activation_{name}"] for name in ("alpha", "beta", "gamma"))
    return _activated(call, layers.gemm(call), [setting for setting in settings if setting is not None])


def _fused_matmul(call: Call) -> Term:
    def arranged(x: Term, name: str) -> Term:
        if call[f"transBatch{name}"] and x.rank >= 3:
            x = x.transpose((*range(1, x.rank - 1), 0, x.rank - 1))
        return swap_last_axes(x) if call[f"trans{name}"] else x

    left, right = map(arranged, call.operands, "AB")
    if call["alpha"] == 1:
        return matrix_product(left, right)
    result: Term = matrix_product(left.widened(), right.widened()) * call["alpha"]
    return result.cast(call.x.dtype)


def _normalised(call: Call, x: Term, is_centred: bool) -> Term:
    scale, shift = call.required("gamma").widened(), call.operand("beta")
    norm = (ops.LayerNorm if is_centred else ops.RmsNorm)(-1, call["epsilon"])
    return x.apply(norm, scale, shift and shift.widened())


def _skip_norm(is_centred: bool, call: Call) -> list[Term]:
    total, dtype = _sum([call.x, call.operand("bias"), call.operand("skip")]), call.x.dtype
    mean = total.mean([-1]) if is_centred else total.like(0).broadcast((*total.shape[:-1], 1))
    spread = inverse_rms(total - mean, [total.rank - 1], call["epsilon"])
    return [
        _normalised(call, total, is_centred).cast(dtype),
        mean.cast(DType.F32),
        spread.cast(DType.F32),
        total.cast(dtype),
    ]


def _simplified_norm(call: Call) -> list[Term]:
    x, scale = call.operands
    result = x.widened().apply(ops.RmsNorm(call["axis"], call["epsilon"]), scale.widened())
    return [result.cast(scale.dtype), inverse_rms(x.widened(), range(call["axis"] % x.rank, x.rank), call["epsilon"])]


def _embed_norm(call: Call) -> list[Term]:
    tokens, segments, mask = call.x, call.operand("segment_ids"), call.operand("mask")
    require(tokens.rank == 2, "input_ids must be [batch, sequence]")
    places = call.operand("position_ids") or Term.positions(call.builder, tokens.shape[1])
    lookups = (("word_embedding", tokens), ("position_embedding", places), ("segment_embedding", segments))
    total = _sum([ids and call.required(name).apply(ops.Gather(), ids) for name, ids in lookups])
    ones = mask.equals(1).cast(DType.I32) if mask else call.term(0, DType.I32).broadcast(tokens.shape)
    dtype = call.required("word_embedding").dtype
    return [_normalised(call, total, True).cast(dtype), ones.reduce("sum", [1]).squeeze([1]), total.cast(dtype)]


def _visible_keys(call: Call, mask: Term, scores: Term) -> Term:
    """A mask holds each sequence's length, or the ends and then the starts, or else a flag for each key."""
    batch, _, queries, keys = scores.shape
    if mask.rank in (2, 3):
        return (mask > 0).reshape((mask.shape[0], 1, queries if mask.rank == 3 else 1, mask.shape[-1]))
    if mask.rank != 1 or mask.shape[0] == 3 * batch + 2:
        raise Unsupported(f"a mask of {mask.value.type} is not supported")
    has_starts, places = mask.shape[0] == 2 * batch, Term.positions(call.builder, keys).cast(mask.dtype)
    edges = call.refit(mask, ((1 + has_starts) * batch,)).reshape((1 + has_starts, batch, 1, 1, 1))
    visible = places < edges.slice(0, 0, 1).squeeze([0])
    return visible & (places >= edges.slice(0, 1, 1).squeeze([0])) if has_starts else visible


def _attend(call: Call, query: Term, key: Term, value: Term, mask: Term | None) -> Term:
    """From `[batch, heads, tokens, depth]` to `[batch, tokens, heads * depth]`."""
    for name in ("past_sequence_length", "cache_indirection"):
        if call.operand(name):
            raise Unsupported(f"its input {name!r}, for a cache that is updated in place, is not supported")
    (depth,) = static(query.shape[3:], "the size of a head")
    scores = query.widened().apply(ops.MatMul(), swap_last_axes(key.widened()))
    scores *= call["scale"] or 1 / math.sqrt(max(depth, 1))
    if bias := call.operand("attention_bias"):
        scores += bias.widened()
    if mask:
        scores += _visible_keys(call, mask, scores).select(0, scores.like(call["mask_filter_value"]))
    if call["unidirectional"]:
        queries, keys = scores.shape[2:]
        is_earlier = Term.positions(call.builder, keys) <= Term.positions(call.builder, queries, 1) + (keys - queries)
        scores += is_earlier.select(0, scores.like(-math.inf))
    result = scores.apply(ops.Softmax(3)).apply(ops.MatMul(), value.widened()).transpose((0, 2, 1, 3))
    return result.reshape((*result.shape[:2], index.product(result.shape[2:]))).cast(call.x.dtype)


def _attention(call: Call) -> list[Term]:
    x, weights, bias, past = call.x, call.required("weights"), call.operand("bias"), call.operand("past")
    if call["do_rotary"] or call["past_present_share_buffer"]:
        raise Unsupported("do_rotary and past_present_share_buffer are not supported")
    require(x.rank == 3 and weights.rank == 2, "takes [batch, sequence, hidden] and a matrix of weights")
    widths = call["qkv_hidden_sizes"] or (weights.shape[1] // 3,) * 3
    require(len(widths) == 3 and sum(widths) == weights.shape[1], "the weights do not hold Q, K and V")

    def projected(number: int) -> Term:
        start = sum(widths[:number])
        product = x.apply(ops.MatMul(), weights.slice(1, start, widths[number]))
        return by_head(product + bias.slice(0, start, widths[number]) if bias else product, call["num_heads"])

    query, key, value = map(projected, range(3))
    if past:
        key, value = (
            past.slice(0, at, 1).squeeze([0]).apply(ops.Concat(2), new) for at, new in enumerate((key, value))
        )
    result = _attend(call, query, key, value, call.operand("mask_index"))
    return [result, stacked((key, value))] if call.wants(1) else [result]


def _multi_head_attention(call: Call) -> list[Term]:
    def unpacked(x: Term) -> list[Term]:
        """From `[batch, tokens, heads, 2 or 3, depth]`."""
        (count,) = static(x.shape[3:4], "the number of packed operands")
        return [x.slice(3, at, 1).reshape((*x.shape[:2], x.shape[2] * x.shape[4])) for at in range(count)]

    given = [operand for name in ("query", "key", "value") if (operand := call.operand(name))]
    parts = [part for operand in given for part in (unpacked(operand) if operand.rank == 5 else [operand])]
    require(len(parts) == 3 and all(part.rank in (3, 4) for part in parts), "needs a query, a key and a value")
    if bias := call.operand("bias"):
        # Keys and values that come by head are from a cache, and have had their bias.
        width = parts[0].shape[2]
        parts = [
            part + bias.slice(0, at * width, part.shape[2]) if part.rank == 3 else part for at, part in enumerate(parts)
        ]
    query, key, value = (by_head(part, call["num_heads"]) for part in parts)
    if past := call.operand("past_key"):
        key, value = past.apply(ops.Concat(2), key), call.required("past_value").apply(ops.Concat(2), value)
    return [_attend(call, query, key, value, call.operand("key_padding_mask")), key, value]


_ATTENDING = {"num_heads": int, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}
_WINDOW = {"auto_pad": "NOTSET", "group": 1, **dict.fromkeys(("kernel_shape", "strides", "dilations", "pads"))}
_TRANSPOSING = {"alpha": 1.0, "transA": 0, "transB": 0}

VENDOR_OPERATORS = (
    microsoft_operator(
        "Attention",
        _attention,
        "input weights [bias] [mask_index] [past] [attention_bias] [past_sequence_length]",
        **_ATTENDING,
        qkv_hidden_sizes=(),
        do_rotary=0,
        rotary_embedding_dim=0,
        past_present_share_buffer=0,
    ),
    microsoft_operator(
        "MultiHeadAttention",
        _multi_head_attention,
        "query [key] [value] [bias] [key_padding_mask] [attention_bias] [past_key] [past_value] "
        "[past_sequence_length] [cache_indirection]",
        **_ATTENDING,
    ),
    microsoft_operator(
        "EmbedLayerNormalization",
        _embed_norm,
        "input_ids [segment_ids] word_embedding position_embedding [segment_embedding] gamma beta [mask] "
        "[position_ids]",
        epsilon=1e-12,
        mask_index_type=0,
    ),
    microsoft_operator(
        "SkipLayerNormalization", partial(_skip_norm, True), "input skip gamma [beta] [bias]", epsilon=1e-12
    ),
    microsoft_operator(
        "SkipSimplifiedLayerNormalization", partial(_skip_norm, False), "input skip gamma [bias]", epsilon=1e-12
    ),
    microsoft_operator("Gelu", partial(_gelu, False), "X"),
    microsoft_operator("BiasGelu", partial(_gelu, False), "A B"),
    microsoft_operator("FastGelu", partial(_gelu, True), "X [bias]"),
    microsoft_operator("QuickGelu", lambda call: call.x.apply(ops.Swish(call["alpha"])), "X", alpha=1.702),
    microsoft_operator("BiasSplitGelu", _split_gelu, "X bias"),
    microsoft_operator("BiasAdd", lambda call: _sum(call.operands).cast(call.x.dtype), "X bias skip"),
    microsoft_operator("FusedConv", _fused_conv, "X W [B] [Z]", **_WINDOW, activation="", activation_params=()),
    microsoft_operator("FusedMatMul", _fused_matmul, "A B", **_TRANSPOSING, transBatchA=0, transBatchB=0),
    microsoft_operator(
        "FusedGemm",
        _fused_gemm,
        "A B [C]",
        **_TRANSPOSING,
        beta=1.0,
        activation="",
        **dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma")),
    ),
    # ONNX Runtime writes this one into the standard domain.
    VendorOperator(
        "",
        "SimplifiedLayerNormalization",
        _simplified_norm,
        ["X", "scale"],
        {"axis": -1, "epsilon": 1e-5, "stash_type": 1},
    ),
)
