"""What a graph should give, and how much of a difference rounding alone explains."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.sketch import Sketch, is_root
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.interpreter import in_float64, interpret, interpret_in_float64
from sketchfuse.ir.operator import Component
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.ops.components.elementwise import Transcendental
from sketchfuse.ir.ops.components.reductions import Combining
from sketchfuse.ir.types import Array, DType, TensorType
from sketchfuse.runtime.observing import difference

from ..passes.decompose import decompose

_PAIRS_OF_RUNS = 6
_FLIPS_MARGIN = 1.5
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
        if self._spreads_flips and self._is_within_flips(name, array):
            return True
        exact = self.exact[name]
        if difference(array, exact) <= tolerance:
            return True
        reach = self._reach[name]
        is_explained = (_distance(array, exact) <= reach) & (reach > 0)
        return difference(np.where(is_explained, exact, array.astype(exact.dtype)), exact) <= tolerance

    @cached_property
    def quantises(self) -> bool:
        """Whether the graph rounds what it computes to codes."""
        return any(isinstance(node.operator, ops.Quantize) for node in self._components.nodes)

    @cached_property
    def _spreads_flips(self) -> bool:
        """Whether a sum takes in codes that the graph has made, and so spreads a flip over many elements."""
        nodes = self._components.nodes
        codes = (node.output for node in nodes if isinstance(node.operator, ops.Quantize))
        reached = Sketch(nodes, ()).downstream(codes)
        return any(is_root(node) and node.output in reached for node in nodes)

    @cached_property
    def _components(self) -> Graph:
        return decompose(self.graph)

    def _is_within_flips(self, name: str, array: Array) -> bool:
        """A number near the middle of two codes may take either. Each such flip moves later numbers across further
        middles, so that in a deep model any element may differ, and only the size of the whole difference tells."""
        error = _norm(_distance(array, self.plain[name]))
        return any(error <= _FLIPS_MARGIN * self._flip_errors(seed)[name] < np.inf for seed in range(_PAIRS_OF_RUNS))

    def _flip_errors(self, seed: int) -> Mapping[str, float]:
        if seed not in self._known_flip_errors:
            runs = self._pair_of_runs(seed)
            self._known_flip_errors[seed] = {
                name: math.hypot(*(_norm(_distance(run[name], plain)) for run in runs))
                for name, plain in self.plain.items()
            }
        return self._known_flip_errors[seed]

    @cached_property
    def _known_flip_errors(self) -> dict[int, Mapping[str, float]]:
        return {}

    def _pair_of_runs(self, seed: int) -> list[dict[str, Array]]:
        """With opposite errors, so that one run of the two crosses any threshold that is near. Empty if one fails."""
        with contextlib.suppress(UserError):
            return [
                interpret(self.graph, self.inputs, partial(_rounded_at_random, np.random.default_rng(seed), sign))
                for sign in (1, -1)
            ]
        return []

    @cached_property
    def _reach(self) -> dict[str, Array]:
        """For each element, how far from float64's value rounding may take it."""
        reach = {name: _distance(self.plain[name], exact) for name, exact in self.exact.items()}
        for up, down in filter(None, map(self._pair_of_runs, range(_PAIRS_OF_RUNS))):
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


def _norm(array: Array) -> float:
    return float(np.linalg.norm(array.reshape(-1)))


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
    if isinstance(component, ops.Quantize):
        # Its division rounds, and may have become a part of the arithmetic before it.
        x, *parameters = operands
        errors = sign * _ARITHMETIC_ERROR * _epsilon(DType.F32) * _draws(generator, x.shape)
        operands = [x.astype(np.float64) * (1 + errors), *parameters]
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
    error = sign * spread * _draws(generator, result.shape)
    return np.where(np.isfinite(error) & (error != 0), result + error, result).astype(dtype.numpy)


def _draws(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Never near 0, which would tell nothing."""
    draws = np.asarray(generator.uniform(-1, 1, shape))
    return np.asarray(draws + np.sign(draws) / 2)


def _is_sum(component: Component) -> bool:
    if isinstance(component, Combining):
        return component.kind == "sum"
    return isinstance(component, Contraction | ops.CumulativeSum)


def _epsilon(dtype: DType) -> float:
    return float(np.spacing(np.ones((), dtype.numpy)))
