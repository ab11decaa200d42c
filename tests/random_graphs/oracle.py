"""Judges compiled graphs. The truth is float64, and the tolerance follows from the graph's own conditioning.

A graph is evaluated again with noise of a rounding's size after every inexact component. How far that moves an
output is how far any float32 implementation may stray. ONNX Runtime must agree with the truth as well, which is
what checks the importer and the interpreter.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from sketchfuse.compiler import compile
from sketchfuse.compiler.frontends.bindings import Bindings
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.ir import ops
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.ops.components.elementwise import Elementwise
from sketchfuse.ir.ops.components.reductions import Combining
from sketchfuse.runtime import load

from .maker import RANGES, RUNS, dimensions_in, model_of

ROUNDING = 2.0**-23
ROUNDINGS_IN_A_PRODUCT = 4
"""At the scale of its largest sum, since Winograd mixes the errors of neighbouring pixels."""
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
        for run in range(len(RUNS) if dimensions_in([case]) else 1):
            _judge(case, run, results[run], options)


def _compile_and_run(cases, options):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model_of(cases), Path(folder, "model.onnx"))
        dims = {name: RANGES[name] for name in dimensions_in(cases)}
        package = compile(Path(folder, "model.onnx"), Path(folder, "package"), dims=dims, no_cache=True, **options)
        with load(package) as model:
            inputs = [tensor for case in cases for tensor in case.inputs]
            return [model.run({tensor.name: tensor.arrays[run] for tensor in inputs}) for run in range(len(RUNS))]


def _judge(case, run, results, options):
    sizes = {name: RUNS[run][name] for name in dimensions_in([case])}
    graph = read_onnx(model_of([case]), Bindings({}, sizes))
    inputs = {tensor.name: tensor.arrays[run] for tensor in case.inputs}
    truth = _in_float64(graph, inputs)
    noisy = [_in_float64(graph, inputs, np.random.default_rng(seed)) for seed in range(5)]
    for tensor in case.outputs:
        name, peer, place = tensor.name, tensor.arrays[run], f"{tensor.name} at {sizes} with {options}, {case}"
        assert (results[name].shape, results[name].dtype) == (peer.shape, peer.dtype), place
        scale = np.abs(truth[name]).max(initial=0)
        strayed = max(np.abs(outputs[name] - truth[name]).max(initial=0) for outputs in noisy)
        tolerance = SAFETY * (strayed + ROUNDING * scale) + np.finfo(np.float32).tiny
        np.testing.assert_allclose(results[name], truth[name], 0, tolerance, err_msg=place)
        slack = 64 * tolerance + PEER_SLACK * max(scale, 1)
        np.testing.assert_allclose(peer, truth[name], 0, slack, err_msg=f"ONNX Runtime's {place}")


@np.errstate(all="ignore")  # An activation may overflow on the side that it does not take.
def _in_float64(graph, inputs, noise=None):
    def widened(array):
        return np.asarray(array, np.float64 if np.asarray(array).dtype.kind == "f" else None)

    def arithmetic(component, types, given):
        operands, dtype = list(map(widened, given)), component.result_types(*types)[0].dtype
        result = np.asarray(component.evaluate(*operands))
        if isinstance(component, ops.Cast) or not dtype.is_float:
            result = result.astype(dtype.numpy)
        result = widened(result)
        if noise is not None and dtype.is_float:
            # Errors of one size would often cancel exactly.
            factors = noise.choice([-1.0, 1.0], result.shape) * noise.uniform(0.5, 2, result.shape)
            result = result + _rounding(component, operands, result) * factors
        return np.asarray(result)

    return {name: widened(array) for name, array in interpret(graph, inputs, arithmetic).items()}


def _rounding(component, operands, result):
    """The size of the error that a component may add to each element."""
    if (
        isinstance(component, Contraction | Combining | ops.CumulativeSum | ops.Scatter)
        and getattr(component, "kind", "sum") == "sum"
    ):
        magnitudes = component.evaluate(*map(np.abs, operands))
        if isinstance(component, Contraction):
            return ROUNDINGS_IN_A_PRODUCT * ROUNDING * magnitudes.max(initial=0)
        return ROUNDING * magnitudes
    if isinstance(component, Elementwise):
        return ROUNDING * np.abs(result) * (result.astype(np.float32) != result)
    return 0
