"""The operators of `com.microsoft` in ONNX Runtime's exports of language models."""

import math

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, static

from ...shaping import joined, padded, stacked
from ..call import Call
from ..refusals import Unsupported
from ..vendor import VendorOperator
from .attention import by_head, soft_capped
from .layers import swap_last_axes

_UNSUPPORTED_INPUTS = ("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
_ONLY_DEFAULTS = {
    "causal": 1,
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
    "kv_cache_bit_width": 0,
    "qk_output": 0,
    "sliding_window_cache": 0,
}


def _rotated(call: Call, x: Term, places: Term, is_interleaved: bool) -> Term:
    """`x` is `[batch, heads, tokens, depth]`, and `places` `[batch or 1, tokens]`. Channels past the tables' stay."""
    tables = call.required("cos_cache"), call.required("sin_cache")
    require(
        tables[0].rank == 2 and tables[0].shape == tables[1].shape, "cos_cache and sin_cache must be equal matrices"
    )
    (depth,), (columns,) = static(x.shape[3:], "the size of a head"), static(tables[0].shape[1:], "the tables' width")
    half = min(call["rotary_embedding_dim"] // 2, columns) if call["rotary_embedding_dim"] else columns
    require(2 * half <= depth, f"the tables rotate {2 * half} channels, but a head has {depth}")
    shape = (places.shape[0], 1, places.shape[1], half)
    cos, sin = (table.slice(1, 0, half).apply(ops.Gather(), places).reshape(shape).widened() for table in tables)
    wide = x.widened()
    real, imaginary = (
        wide.slice(3, at, half, 2) if is_interleaved else wide.slice(3, at * half, half) for at in (0, 1)
    )
    parts = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    if is_interleaved:
        parts = [stacked(parts, 4).reshape((*x.shape[:3], 2 * half))]
    if 2 * half < depth:
        parts.append(wide.slice(3, 2 * half, depth - 2 * half))
    return joined(parts, 3).cast(x.dtype)


def _rotary_embedding(call: Call) -> Term:
    x, places = call.x, call.required("position_ids")
    if call["is_packed_batching"] or call["scale"] != 1:
        raise Unsupported("is_packed_batching and a scale other than 1 are not supported")
    require(x.rank in (3, 4), "takes [batch, sequence, hidden] or [batch, heads, sequence, depth]")
    require(
        x.rank == 4 or call["num_heads"] or not call["rotary_embedding_dim"], "rotary_embedding_dim needs num_heads"
    )
    heads = call["num_heads"] or index.largest(x.shape[-1] // (2 * call.required("cos_cache").shape[-1]))
    split = by_head(x, heads)
    if places.rank < 2:
        require(places.value.type.elements == 1, "position_ids must be one offset, or [batch, sequence]")
        places = places.reshape((1, 1)) + Term.positions(call.builder, split.shape[2]).cast(places.dtype)
    else:
        places = call.refit(places, (split.shape[0], split.shape[2]))
    result = _rotated(call, split, places, call["interleaved"])
    return result if x.rank == 4 else result.transpose((0, 2, 1, 3)).reshape(x.shape)


def _operands_by_head(call: Call) -> list[Term]:
    counts = call["num_heads"], call["kv_num_heads"], call["kv_num_heads"]
    require(
        min(counts) > 0 and counts[0] % counts[1] == 0, f"{counts[1]} key heads do not serve {counts[0]} query heads"
    )
    require(call.x.rank == 3, "the query must be [batch, sequence, hidden]")
    if call.operand("key"):
        parts = [call.required(name) for name in ("query", "key", "value")]
    else:
        depth = call.x.shape[2] // sum(counts)
        parts = [call.x.slice(2, sum(counts[:at]) * depth, count * depth) for at, count in enumerate(counts)]
    query, *others = map(by_head, parts, counts)
    return [query, *(call.refit(part, (query.shape[0], counts[1], *query.shape[2:])) for part in others)]


def _checked_zero(call: Call, holds: Term) -> Term:
    """Zeros, from a lookup that is out of range, and so fails the run, wherever the condition does not hold."""
    return call.term(0, DType.I64).broadcast((2,)).apply(ops.Gather(), holds.select(call.term(0, DType.I64), 2))


def _written_at(call: Call, past: Term, new: Term, earlier: Term, capacity: Dimension) -> Term:
    """Each sequence's `earlier` positions of the past, then the new ones, and then zeros."""
    fresh, offsets = new.shape[2], Term.positions(call.builder, capacity, 1) - earlier
    spread = offsets.apply(ops.Maximum(), 0).apply(ops.Minimum(), fresh - 1)
    moved = new.apply(ops.GatherElements(2), spread.broadcast((*new.shape[:2], capacity, new.shape[3])))
    kept = padded(past, 2, 0, capacity - past.shape[2])
    return (offsets < 0).select(kept, (offsets < fresh).select(moved, 0))


def _weights(call: Call, scores: Term) -> Term:
    """A sink is one more score, whose weight goes to no value."""
    sink = call.operand("head_sink")
    if sink is None and call["smooth_softmax"] != 1:
        return scores.apply(ops.Softmax(3))
    sink = sink.widened().reshape((scores.shape[1], 1, 1)) if sink else scores.like(0)
    greatest = scores.reduce("max", [3]).apply(ops.Maximum(), sink)
    powers = (scores - greatest).apply(ops.Exp())
    return powers / (powers.reduce("sum", [3]) + (sink - greatest).apply(ops.Exp()))


def _group_query_attention(call: Call) -> list[Term]:
    given = [name for name in _UNSUPPORTED_INPUTS if call.operand(name)]
    for name in given + [name for name, default in _ONLY_DEFAULTS.items() if call[name] != default]:
        raise Unsupported(f"its {name!r} is not supported")
    query, key, value = _operands_by_head(call)
    batch, heads, fresh, depth = query.shape
    pasts = [call.operand(name) or key.slice(2, 0, 0) for name in ("past_key", "past_value")]
    require(pasts[0].rank == 4, "the past must be [batch, heads, sequence, depth]")
    stored = pasts[0].shape[2]
    pasts = [call.refit(past, (*key.shape[:2], stored, depth)) for past in pasts]
    (total,) = call.dimensions("total_sequence_length", stored + fresh)
    capacity = index.maximum(total, stored)
    lengths = call.refit(call.required("seqlens_k").reshape((-1,)), (batch,)).cast(DType.I64) + 1
    earlier = (lengths - fresh).apply(ops.Maximum(), 0).reshape((batch, 1, 1, 1))

    # A sequence that is shorter than its cache is written into the middle of it. One sequence alone has no need to be,
    # so if its cache is to be a state, that is an error, and the new keys are simply appended.
    appends = call.keeps_state and batch == 1 and capacity == stored + fresh
    is_sound = earlier.equals(stored) if appends else (earlier <= stored) & (earlier + fresh <= capacity)
    earlier = _checked_zero(call, is_sound) + (stored if appends else earlier)
    places = earlier + Term.positions(call.builder, fresh, 1)
    if call["do_rotary"]:
        turns = call.operand("position_ids") or places.reshape((batch, fresh))
        query, key = (
            _rotated(call, x, call.refit(turns, (batch, fresh)), call["rotary_interleaved"]) for x in (query, key)
        )
    keys, values = (
        past.apply(ops.Concat(2), new) if appends else _written_at(call, past, new, earlier, capacity)
        for past, new in zip(pasts, (key, value), strict=True)
    )

    sharing = index.largest(heads // key.shape[1])
    scores = query.widened().apply(ops.MatMul(), swap_last_axes(keys.widened().repeat(1, sharing)))
    scores *= call["scale"] or 1 / math.sqrt(max(index.largest(depth), 1))
    scores = soft_capped(scores, call["softcap"])
    if bias := call.operand("attention_bias"):
        require(bias.rank == 4, "attention_bias must have four axes")
        bias = call.refit(bias, (*bias.shape[:2], fresh, total)).widened()
        scores += padded(bias, 3, 0, capacity - total)
    distance = places - Term.positions(call.builder, capacity)
    visible = distance >= 0
    if call["local_window_size"] > 0:
        visible &= distance < call["local_window_size"]
    weights = _weights(call, scores + visible.select(0, scores.like(-math.inf)))
    result = weights.apply(ops.MatMul(), values.widened().repeat(1, sharing)).transpose((0, 2, 1, 3))
    return [result.reshape((batch, fresh, heads * depth)).cast(call.x.dtype), keys, values]


_ATTENTION_INPUTS = (
    "query [key] [value] [past_key] [past_value] seqlens_k total_sequence_length [cos_cache] [sin_cache] "
    "[position_ids] [attention_bias] [head_sink]"
)

VENDOR_OPERATORS = (
    VendorOperator(
        "com.microsoft",
        "GroupQueryAttention",
        _group_query_attention,
        [*_ATTENTION_INPUTS.split(), *(f"[{name}]" for name in _UNSUPPORTED_INPUTS)],
        {
            "num_heads": int,
            "kv_num_heads": int,
            "scale": 0.0,
            "softcap": 0.0,
            "local_window_size": -1,
            "do_rotary": 0,
            "rotary_interleaved": 0,
            "smooth_softmax": -1,
            # These matter only with the norms' weights.
            **dict.fromkeys(("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")),
            **_ONLY_DEFAULTS,
        },
    ),
    VendorOperator(
        "com.microsoft",
        "RotaryEmbedding",
        _rotary_embedding,
        ["input", "position_ids", "cos_cache", "sin_cache"],
        {"interleaved": 0, "is_packed_batching": 0, "num_heads": 0, "rotary_embedding_dim": 0, "scale": 1.0},
    ),
)
