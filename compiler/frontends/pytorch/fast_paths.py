"""In inference, PyTorch's own transformer layers call fused operators that its exporter cannot translate."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

_KEY_PADDING = 1
"""Of the mask types. The others broadcast against the scores as they are."""


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    queries, keys, values = (
        functional.linear(*projection).unflatten(-1, (heads, -1)).transpose(1, 2)
        for projection in zip((query, key, value), weight.split(width), bias.split(width), strict=True)
    )
    scores = queries @ keys.mT * (width // heads) ** -0.5
    if mask is not None:
        # The fused operator takes any element other than zero as masked, even in a mask of floats.
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ values).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def _encoder_layer(
    x: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    *others: Any,
) -> Any:
    first_norm, second_norm, expansion, contraction = (others[start : start + 2] for start in range(0, 8, 2))
    mask, mask_type = (*others[8:], None, None)[:2]

    def attend(x: Any) -> Any:
        return _attention(x, x, x, width, heads, weight, bias, out_weight, out_bias, mask, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *expansion)), *contraction)

    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), *norm, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), *norm, epsilon)
    return x


SPELLED_OUT: Mapping[Any, Callable[..., Any]] = {
    torch._native_multi_head_attention: _attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}
