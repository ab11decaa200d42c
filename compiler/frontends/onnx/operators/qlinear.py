"""The QLinear family of `com.microsoft`. Each is a float operator between dequantising and quantising."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sketchfuse.ir import ops
from sketchfuse.ir.errors import require
from sketchfuse.ir.ops.composites.quantised import (
    one_number,
)
from sketchfuse.ir.ops.composites.terms import Term
from sketchfuse.ir.types import DType

from ..call import Call, Translation
from ..vendor import microsoft_operator
from . import elementwise, layers, reductions
from .quantised import scale_of, zero_point_of


def _dequantised(call: Call, position: int) -> Term:
    """The operand at a position, which its scale and zero point follow."""
    codes, scale = (*call.values, None)[position : position + 2]
    require(codes and scale, f"input {position} needs a scale")
    assert codes and scale
    source = Term(call.builder, codes)
    return source.apply(ops.DequantizeLinear(), *_per_tensor(call, position + 1, source.dtype))


def _per_tensor(call: Call, position: int, dtype: DType) -> tuple[Term, Term]:
    """The scale at a position, and the zero point after it."""
    names = {place: name for name, place in call.positions.items()}
    name, zero_name = (names.get(place, f"input {place}") for place in (position, position + 1))
    named = replace(call, positions={name: position, zero_name: position + 1})
    return one_number(scale_of(named, name), name), one_number(zero_point_of(named, zero_name, dtype), zero_name)


def _around(translation: Translation, *positions: int) -> Translation:
    """A float operator's translation on the operands at these positions. The result's scale follows the last."""

    def translate(call: Call) -> Term:
        codes = call.values[positions[-1]]
        assert codes is not None
        operands = [*call.values[: positions[0]], *(_dequantised(call, position).value for position in positions)]
        result = _first(translation(replace(call, values=operands, positions={})))
        return result.apply(ops.QuantizeLinear(), *_per_tensor(call, positions[-1] + 3, codes.dtype))

    return translate


def _first(results: Term | Sequence[Term | None]) -> Term:
    first = results if isinstance(results, Term) else results[0]
    assert first is not None
    return first


def _pool(name: str, call: Call) -> Term:
    first = (0, call.x.rank - 1, *range(1, call.x.rank - 1)) if call["channels_last"] else tuple(range(call.x.rank))
    pooled = _first(layers.TRANSLATIONS[name](replace(call, values=[call.x.transpose(first).value])))
    return pooled.transpose(map(first.index, range(pooled.rank)))


def _mean(call: Call) -> Term:
    axes = tuple(call["axes"] or range(call.x.rank))
    return call.x.mean(axes) if call["keepdims"] else call.x.mean(axes).squeeze(axes)


def _softmax(call: Call) -> Term | Sequence[Term | None]:
    return reductions.TRANSLATIONS["Softmax"](replace(call, version=call["opset"]))


def _concat(call: Call) -> Term:
    require(len(call.values) % 3 == 2, "each tensor needs a scale and a zero point")
    first, *others = (_dequantised(call, position) for position in range(2, len(call.values), 3))
    return first.apply(ops.Concat(call["axis"]), *others).apply(ops.QuantizeLinear(), *_per_tensor(call, 0, DType.U8))


_UNARY = "X X_scale [X_zero_point] Y_scale [Y_zero_point]"
_BINARY = "A A_scale [A_zero_point] B B_scale [B_zero_point] C_scale [C_zero_point]"
_FLOAT = elementwise.TRANSLATIONS

VENDOR_OPERATORS = (
    microsoft_operator("QLinearAdd", _around(_FLOAT["Add"], 0, 3), _BINARY),
    microsoft_operator("QLinearMul", _around(_FLOAT["Mul"], 0, 3), _BINARY),
    microsoft_operator("QLinearSigmoid", _around(_FLOAT["Sigmoid"], 0), _UNARY),
    microsoft_operator("QLinearLeakyRelu", _around(_FLOAT["LeakyRelu"], 0), _UNARY, alpha=0.01),
    microsoft_operator("QLinearSoftmax", _around(_softmax, 0), _UNARY, axis=-1, opset=int),
    microsoft_operator("QLinearReduceMean", _around(_mean, 0), _UNARY, axes=tuple, keepdims=int),
    microsoft_operator(
        "QLinearGlobalAveragePool", _around(partial(_pool, "GlobalAveragePool"), 0), _UNARY, channels_last=0
    ),
    microsoft_operator(
        "QLinearAveragePool",
        _around(partial(_pool, "AveragePool"), 0),
        _UNARY,
        auto_pad="NOTSET",
        ceil_mode=0,
        channels_last=0,
        count_include_pad=0,
        kernel_shape=tuple,
        pads=None,
        strides=None,
    ),
    microsoft_operator(
        "QLinearWhere",
        _around(_FLOAT["Where"], 1, 4),
        "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point",
    ),
    microsoft_operator("QLinearConcat", _concat, "Y_scale Y_zero_point inputs...", axis=int),
)
