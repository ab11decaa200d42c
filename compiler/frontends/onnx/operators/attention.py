"""Attention, in the plain form that fusion knows: a product, a softmax and a product.

Its function body would do, but spells out masks and guards even for a node that has none.
"""

import functools
import math

from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType, static

from ...shaping import padded
from ..call import Call, Translation
from ..tensors import element_type
from .layers import swap_last_axes


def _attention(call: Call) -> list[Term]:
    query, key, value = call.operands[:3]
    require(query.rank == key.rank == value.rank and query.rank in (3, 4), "Q, K and V need three axes each, or four")
    query = by_head(query, call["q_num_heads"])
    key, value = (by_head(x, call["kv_num_heads"]) for x in (key, value))
    past_key, past_value, fresh = call.operand("past_key"), call.operand("past_value"), key.shape[2]
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    if past_key and past_value:
        key, value = past_key.apply(ops.Concat(2), key), past_value.apply(ops.Concat(2), value)
    heads, shared, depth = static((query.shape[1], key.shape[1], query.shape[3]), "the count and size of heads")
    require(shared and depth and heads % shared == 0, f"{shared} key heads do not serve {heads} query heads")

    keys, values = (x.widened().repeat(1, heads // shared) for x in (key, value))
    scores = query.widened().apply(ops.MatMul(), swap_last_axes(keys))
    scores *= 1 / math.sqrt(depth) if call["scale"] is None else call["scale"]
    capped = soft_capped(scores, call["softcap"])
    bias = _bias(call, scores, key.shape[2] - fresh)
    biased = capped if bias is None else capped + bias
    require(biased.shape == scores.shape, "attn_mask must broadcast to [batch, heads, queries, keys]")
    is_double = call["softmax_precision"] is not None and element_type(call["softmax_precision"]) == DType.F64
    weights = (biased.cast(DType.F64) if is_double else biased).apply(ops.Softmax(3)).cast(scores.dtype)
    result = weights.cast(values.dtype).apply(ops.MatMul(), values)
    if bias is not None and (call.operand("attn_mask") or call.operand("nonpad_kv_seqlen") or _has_window(call)):
        # A query that may see no key gives zeros. Choosing after the product leaves the plain form whole.
        is_blind = bias.reduce("max", [-1] if bias.rank else []).equals(-math.inf)
        result, weights = is_blind.select(0, result), is_blind.select(0, weights)
    if call.x.rank == 3:
        result = result.transpose((0, 2, 1, 3)).reshape((*call.x.shape[:2], heads * value.shape[3]))
    require(0 <= call["qk_matmul_output_mode"] <= 3, "qk_matmul_output_mode must be from 0 to 3")
    shown = (scores, capped, biased, weights)[call["qk_matmul_output_mode"]]
    return [result.cast(query.dtype), key, value, shown.cast(query.dtype)]


def by_head(x: Term, heads: int | None) -> Term:
    """As `[batch, heads, tokens, depth]`."""
    if x.rank == 4:
        return x
    require(heads and heads > 0, "with three axes, q_num_heads and kv_num_heads must be given")
    return x.reshape((*x.shape[:2], heads or 1, x.shape[2] // (heads or 1))).transpose((0, 2, 1, 3))


def soft_capped(scores: Term, cap: float) -> Term:
    """A cap of 0 is none."""
    return (scores / cap).apply(ops.Tanh()) * cap if cap > 0 else scores


def _has_window(call: Call) -> bool:
    return any(call[name] not in (None, -1) for name in ("left_window_size", "right_window_size"))


def _bias(call: Call, scores: Term, cached: Dimension) -> Term | None:
    """What is added to the scores: minus infinity for each key that a query may not see."""
    queries, keys = scores.shape[2:]
    mask, lengths = call.operand("attn_mask"), call.operand("nonpad_kv_seqlen")
    key_place, query_place = Term.positions(call.builder, keys), Term.positions(call.builder, queries, 1)
    allowed: list[Term] = []
    if lengths:
        lengths = lengths.reshape((scores.shape[0], 1, 1, 1))
        allowed.append(key_place < lengths)
    # The last query lines up with the last key of a cache.
    distance = query_place + (lengths - queries if lengths else cached) - key_place
    if call["is_causal"]:
        allowed.append(distance >= 0)
    for name, away in (("left_window_size", distance), ("right_window_size", -distance)):
        if call[name] not in (None, -1):
            allowed.append(away <= call[name])
    if mask:
        # From opset 24 on, a mask that is too short hides the keys that it lacks. Before, it broadcasts.
        is_short = mask.rank > 0 and mask.shape[-1] != keys and index.at_most(mask.shape[-1], keys)
        if is_short and (call.version >= 24 or mask.shape[-1] != 1):
            mask = mask if mask.dtype == DType.BOOL else mask.cast(scores.dtype)
            mask = padded(mask, -1, 0, keys - mask.shape[-1], 0 if mask.dtype == DType.BOOL else -math.inf)
        if mask.dtype == DType.BOOL:
            allowed.append(mask)
    added = mask.cast(scores.dtype) if mask and mask.dtype != DType.BOOL else None
    if not allowed:
        return added
    return functools.reduce(Term.__and__, allowed).select(added or scores.like(0), -math.inf)


TRANSLATIONS: dict[str, Translation] = {"Attention": _attention}
