"""What a graph should give, and how much of a difference rounding alone explains."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.interpreter import in_float64, interpret, interpret_in_float64
from sketchfuse.ir.operator import Component
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.ops.components.elementwise import Transcendental
from sketchfuse.ir.ops.components.reductions import Combining
from sketchfuse.ir.types import Array, DType, TensorType
from sketchfuse.runtime.observing import difference

_PAIRS_OF_RUNS = 6
_ARITHMETIC_ERROR, _FUNCTION_ERROR = 2, 8
"""The size of a random error in epsilons of the arithmetic, beside one epsilon of the stored type."""


@dataclass(frozen=True)
class Reference:
    """The interpreter's outputs for these inputs.

    It rounds in only one of the ways that a correct kernel may, and in any one element it may be lucky. So the
    reach of rounding is also sampled, by runs in which each rounding error is drawn at random.
    """

    graph: Graph
    inputs: Mapping[str, Array]
    ordinary: float
    """The error that rounding gives in a well-conditioned graph. A smaller one needs no explanation."""

    @cached_property
    def plain(self) -> dict[str, Array]:
        return interpret(self.graph, self.inputs)

    @cached_property
    def exact(self) -> dict[str, Array]:
        # Rounded otherwise, a float that becomes an index may be out of range.
        with contextlib.suppress(UserError):
            return interpret_in_float64(self.graph, self.inputs)
        return self.plain

    def error(self, outputs: Mapping[str, Array]) -> float:
        """The largest difference from the interpreter."""
        return max((difference(array, self.plain[name]) for name, array in outputs.items()), default=0.0)

    def accepts(self, outputs: Mapping[str, Array], tolerance: float) -> bool:
        """Whether each output is the interpreter's, or differs only where and as far as rounding can move it."""
        return all(self._accepts(name, array, tolerance) for name, array in outputs.items())

    def _accepts(self, name: str, array: Array, tolerance: float) -> bool:
        error = difference(array, self.plain[name])
        if error <= max(tolerance, self.ordinary) or array.shape != self.plain[name].shape:
            return error <= tolerance
        exact = self.exact[name]
        if difference(array, exact) <= tolerance:
            return True
        reach = self._reach[name]
        is_explained = (_distance(array, exact) <= reach) & (reach > 0)
        return difference(np.where(is_explained, exact, array.astype(exact.dtype)), exact) <= tolerance

    @cached_property
    def _reach(self) -> dict[str, Array]:
        """For each element, how far from float64's value rounding may take it."""
        reach = {name: _distance(self.plain[name], exact) for name, exact in self.exact.items()}
        for seed in range(_PAIRS_OF_RUNS):
            with contextlib.suppress(UserError):
                # With opposite errors, so that one run of the two crosses any threshold that is near.
                up, down = (
                    interpret(self.graph, self.inputs, partial(_rounded_at_random, np.random.default_rng(seed), sign))
                    for sign in (1, -1)
                )
                for name, exact in self.exact.items():
                    reach[name] = np.maximum(reach[name], _reach_between(up[name], down[name], exact))
        for name, exact in self.exact.items():
            # If the interpreter lands on a pole somewhere, so may any element that has no right digit.
            if np.any(np.isfinite(exact) & ~np.isfinite(self.plain[name])):
                reach[name] = np.where(reach[name] > np.abs(exact) / 2, np.inf, reach[name])
        return reach


def _distance(array: Array, exact: Array) -> Array:
    """Element by element. It is infinite where only one is NaN."""
    ours, theirs = array.astype(np.float64), exact.astype(np.float64)
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
    return np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, gap)


def _reach_between(up: Array, down: Array, exact: Array) -> Array:
    # If the value collapses in both directions, a pole lies between, as in 1 / x. A smaller error may come any nearer.
    with np.errstate(all="ignore"):
        ratios = np.stack([up, down]).astype(np.float64) / exact
    has_pole = np.all((ratios < 0.5) & (ratios != 0), axis=0) & (up != down) & (exact != 0)
    return np.where(has_pole, np.inf, np.maximum(_distance(up, exact), _distance(down, exact)))


def _rounded_at_random(
    generator: np.random.Generator,
    sign: int,
    component: Component,
    types: Sequence[TensorType],
    operands: Sequence[Array],
) -> Array:
    dtype = component.result_types(*types)[0].dtype
    result = in_float64(component, types, operands)
    if not dtype.is_float or isinstance(component, ops.Cast):
        return result.astype(dtype.numpy)
    if _is_sum(component):
        # The error of a sum follows the size of its terms, however much they cancel.
        size = in_float64(component, types, [np.abs(operand) for operand in operands])
        spread = _epsilon(dtype) * np.abs(result) + _ARITHMETIC_ERROR * _epsilon(dtype.arithmetic) * size
    else:
        epsilons = _FUNCTION_ERROR if isinstance(component, Transcendental | ops.Pow) else _ARITHMETIC_ERROR
        relative = _epsilon(dtype) + epsilons * _epsilon(dtype.arithmetic)
        spread = np.where(result.astype(dtype.numpy) == result, 0, relative * np.abs(result))
    draws = generator.uniform(-1, 1, result.shape)
    error = sign * spread * (draws + np.sign(draws) / 2)  # Never near 0, which would tell nothing.
    return np.where(np.isfinite(error) & (error != 0), result + error, result).astype(dtype.numpy)


def _is_sum(component: Component) -> bool:
    if isinstance(component, Combining):
        return component.kind == "sum"
    return isinstance(component, Contraction | ops.CumulativeSum)


def _epsilon(dtype: DType) -> float:
    return float(np.spacing(np.ones((), dtype.numpy)))
