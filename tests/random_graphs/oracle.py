"""Judges compiled graphs. The truth is float64, and the tolerance follows from the graph's own conditioning.

A graph is evaluated again with noise of a rounding's size after every inexact component. How far that moves an
output is how far any float32 implementation may stray. ONNX Runtime must agree with the truth as well, which is
what checks the importer and the interpreter.

Under a lower `precision`, the noisy evaluations also round each operand that the compiler may narrow.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from sketchfuse.compiler import compile
from sketchfuse.compiler.frontends.bindings import Bindings
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.ir import index, ops
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.ops.components.reductions import Combining
from sketchfuse.runtime import load

from .maker import RUNS, Tensor, model_of, symbols_in

ROUNDING = 2.0**-23
ROUNDINGS_IN_A_PRODUCT = 4
"""At the scale of its largest sum, since Winograd mixes the errors of neighbouring pixels."""
ROUNDINGS_IN_BLOCKS = 16
"""The same where weights are in blocks, and so activations may be rounded to 16 bits."""
NARROWED = {"f16": (np.float16, object), "bf16": (ml_dtypes.bfloat16, Contraction)}
"""For each precision, the type that it rounds to, and the components whose operands it may round."""
NOISY_RUNS = 5
SAFETY = 16
"""The tolerance, in multiples of what the noise did."""
PEER_SLACK = 2e-3
"""ONNX Runtime's own long sums drift, and its activations are short polynomials."""


def check_cases(cases, **options):
    """Compile the cases as one model. A failure names the seed that fails, alone if it does."""
    try:
        results = _compile_and_run(cases, options)
    except Exception as error:
        if len(cases) > 1:
            check_cases(cases[: len(cases) // 2], **options)
            check_cases(cases[len(cases) // 2 :], **options)
        raise AssertionError(f"with {options}, {cases[0] if len(cases) == 1 else 'all together'}") from error
    for case in cases:
        _judge(case, results, options)


def _compile_and_run(cases, options):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model_of(cases), Path(folder, "model.onnx"))
        dims = {name: "{}..{}".format(*index.bounds(symbol)) for name, symbol in symbols_in(cases).items()}
        state = {output: input for case in cases for output, input in case.state.items()}
        options = {"dims": dims, "state": state, "no_cache": True, **options}
        inputs = [tensor for case in cases for tensor in case.inputs if tensor.name not in state.values()]
        results = []
        with load(compile(Path(folder, "model.onnx"), Path(folder, "package"), **options)) as model:
            for run in range(len(RUNS)):
                outputs = model.run({tensor.name: tensor.arrays[run] for tensor in inputs})
                kept = model.get_state() if state else {}
                results.append(outputs | {output: kept[input] for output, input in state.items()})
        return results


def _judge(case, results, options):
    """The truth and each noisy evaluation carry a state of their own."""
    has_blocks = any(node.op_type == "MatMulNBits" for node in case.nodes)
    roundings = ROUNDINGS_IN_BLOCKS if has_blocks else ROUNDINGS_IN_A_PRODUCT
    noises = [None, *map(np.random.default_rng, range(NOISY_RUNS))]
    states = [{}] * len(noises)
    for run in range(len(RUNS) if symbols_in([case]) or case.state else 1):
        graph, inputs = _at_fixed_sizes(case, run)
        evaluations = [
            _in_float64(graph, inputs | state, noise, roundings, options.get("precision"))
            for state, noise in zip(states, noises, strict=True)
        ]
        states = [
            {input: np.asarray(outputs[output], np.float32) for output, input in case.state.items()}
            for outputs in evaluations
        ]
        for tensor in case.outputs:
            truth, *noisy = (outputs[tensor.name] for outputs in evaluations)
            place = f"{tensor.name} in run {run} with {options}, {case}"
            _compare(results[run][tensor.name], tensor.arrays[run], truth, noisy, place)


def _at_fixed_sizes(case, run):
    """The graph and its inputs. Settled codes are among those, or noise would flip some and widen the tolerance."""
    inputs = {tensor.name: tensor.arrays[run] for tensor in (*case.inputs, *case.settled)}
    nodes = [node for node in case.nodes if node.output[0] not in inputs]
    tensors = [Tensor(name, array.shape, (array,)) for name, array in inputs.items()]
    return read_onnx(model_of([replace(case, nodes=nodes, inputs=tensors)]), Bindings({}, {})), inputs


def _compare(result, peer, truth, noisy, place):
    assert (result.shape, result.dtype) == (peer.shape, peer.dtype), place
    scale = np.abs(truth).max(initial=0)
    strayed = max(np.abs(array - truth).max(initial=0) for array in noisy)
    tolerance = SAFETY * (strayed + ROUNDING * scale) + np.finfo(np.float32).tiny
    np.testing.assert_allclose(result, truth, 0, tolerance, err_msg=place)
    slack = 64 * tolerance + PEER_SLACK * max(scale, 1)
    np.testing.assert_allclose(peer, truth, 0, slack, err_msg=f"ONNX Runtime's {place}")


@np.errstate(all="ignore")  # An activation may overflow on the side that it does not take.
def _in_float64(graph, inputs, noise, roundings_in_a_product, precision):
    narrow, narrowed_components = NARROWED.get(precision, (None, ()))
    grid = noise.uniform(0.5, 1) if noise is not None and narrow else None

    def widened(array):
        return np.asarray(array, np.float64 if np.asarray(array).dtype.kind == "f" else None)

    def arithmetic(component, types, given):
        operands, dtype = list(map(widened, given)), component.result_types(*types)[0].dtype
        if grid and isinstance(component, narrowed_components):
            operands = [_rounded(array, narrow, grid) if array.dtype.kind == "f" else array for array in operands]
        result = np.asarray(component.evaluate(*operands))
        if isinstance(component, ops.Cast) or not dtype.is_float:
            result = result.astype(dtype.numpy)
        result = widened(result)
        if noise is not None and dtype.is_float:
            # Errors of one size would often cancel exactly.
            factors = noise.choice([-1.0, 1.0], result.shape) * noise.uniform(0.5, 2, result.shape)
            result = result + _rounding(component, operands, result, roundings_in_a_product) * factors
        return np.asarray(result)

    return {name: widened(array) for name, array in interpret(graph, inputs, arithmetic).items()}


def _rounding(component, operands, result, roundings_in_a_product):
    """The size of the error that a component may add to each element."""
    if (
        isinstance(component, Contraction | Combining | ops.CumulativeSum | ops.Scatter)
        and getattr(component, "kind", "sum") == "sum"
    ):
        magnitudes = component.evaluate(*map(np.abs, operands))
        if isinstance(component, Contraction):
            return roundings_in_a_product * ROUNDING * magnitudes.max(initial=0)
        return ROUNDING * magnitudes
    if isinstance(component, Elementwise):
        return ROUNDING * np.abs(result) * (result.astype(np.float32) != result)
    return 0


def _rounded(array, narrow, grid):
    """The array rounded to the numbers of the type `narrow` divided by `grid`, which each evaluation picks anew.

    Fresh noise for each reader would not do: equal numbers must stay equal, or `exp(x - max(x))` could overflow.
    """
    largest = float(ml_dtypes.finfo(narrow).max)
    rounded = (np.clip(array, -largest, largest) * grid).astype(narrow).astype(np.float64) / grid
    return np.where(array.astype(narrow) == array, array, rounded)
