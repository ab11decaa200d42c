"""Runs ONNX's own node cases through compiled kernels, prints the counts, and can write the table in docs/onnx.md."""

import re
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from sketchfuse.compiler import onnx_backend
from sketchfuse.compiler.frontends.bindings import Bindings
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.compiler.frontends.onnx.operators import randomness
from sketchfuse.compiler.frontends.onnx.schemas import TRANSLATED
from sketchfuse.compiler.frontends.onnx.specialising import specialise
from sketchfuse.compiler.frontends.onnx.tensors import ELEMENT_TYPES
from sketchfuse.ir import UserError
from sketchfuse.ir.interpreter import interpret

from .engines import reference

PAGE = Path(__file__).parent.parent / "docs/onnx.md"
OPERATORS = sorted({*TRANSLATED, "RotaryEmbedding"})
"""Those that are promised. Others may work too, through their function bodies."""
RANDOM = frozenset(randomness.TRANSLATIONS)
"""Their cases expect the numbers of NumPy's generator."""
LEAST_TOLERANCE = {np.dtype(np.float16): 2**-9, np.dtype(ml_dtypes.bfloat16): 2**-6}
NOISY = ("test_dft_inverse", "test_dft_inverse_opset19")
"""Where the true result is 0, these expect the rounding errors of one FFT, to within 1e-7."""
VERDICTS = ("passed", "refused", "wrong", "crashed", "left out")


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    expected: list
    rtol: float
    atol: float

    @property
    def operators(self):
        return {node.op_type for node in self.model.graph.node}


def load_cases(operators=OPERATORS):
    """The cases that use only these operators and our element types, and are not for training."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    return [_case(test) for test in tests if _is_in_scope(test, operators)]


def _is_in_scope(test, operators):
    graph = test.model.graph
    types = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
    is_known = operators is None or all(node.op_type in operators and not node.domain for node in graph.node)
    is_random = any(node.op_type in RANDOM for node in graph.node)
    is_fair = not is_random and test.name not in NOISY
    return is_known and is_fair and types <= ELEMENT_TYPES.keys() and "training" not in test.name


def _case(test):
    ((inputs, expected),) = ([list(map(_array, side)) for side in each] for each in test.data_sets)
    named = dict(zip((each.name for each in test.model.graph.input), inputs, strict=True))
    return Case(test.name, test.model, named, expected, test.rtol, test.atol)


def _array(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def run(case, engine):
    """The case's outputs on `cpu`, `opencl` or the `interpreter`."""
    if engine != "interpreter":
        return onnx_backend.run_model(case.model, case.inputs, engine)
    model, inputs = specialise(case.model, case.inputs)
    return list(interpret(read_onnx(model, Bindings({name: x.shape for name, x in inputs.items()})), inputs).values())


def check(case, outputs):
    """Raises AssertionError unless the outputs are the expected ones, at the case's tolerance."""
    assert len(outputs) == len(case.expected), f"{len(outputs)} outputs"
    for output, expected in zip(map(np.asarray, outputs), case.expected, strict=True):
        assert (output.dtype, output.shape) == (expected.dtype, expected.shape), f"{output.dtype}{output.shape}"
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(output, expected)
        else:
            rtol = max(case.rtol, LEAST_TOLERANCE.get(expected.dtype, 0))
            np.testing.assert_allclose(output.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def _by_reference(case):
    return ReferenceEvaluator(case.model).run(None, case.inputs)


def _by_onnx_runtime(case):
    onnxruntime.set_default_logger_severity(4)  # Its refusals are expected here.
    return list(reference(case.model.SerializeToString(), case.inputs).values())


def judge(engine, case, peer=_by_reference):
    """A verdict and its reason. A case that the peer fails is left out."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check(case, peer(case))
    except Exception:
        return "left out", ""
    try:
        outputs = run(case, engine)
    except UserError as error:
        return "refused", str(error).splitlines()[-1].strip()
    except Exception as error:
        return "crashed", repr(error)
    try:
        check(case, outputs)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    return "passed", ""


def write_table(cases, verdicts):
    """Replaces what stands between the page's two markers."""
    engines = list(verdicts)
    lines = [
        f"| operator | meanings, by first opset | cases | {' | '.join(f'pass on {each}' for each in engines)} |",
        "|---|---|" + "---:|" * (len(engines) + 1),
    ]
    versions = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        versions.setdefault((schema.domain, schema.name), []).append(schema.since_version)
    counted = [at for at, verdict in enumerate(verdicts[engines[0]]) if verdict != "left out"]

    def row(title, opsets, chosen):
        passes = (sum(verdicts[engine][at] == "passed" for at in chosen) for engine in engines)
        return f"| {title} | {opsets} | {len(chosen)} | {' | '.join(map(str, passes))} |"

    for name in OPERATORS:
        opsets = ", ".join(map(str, sorted({max(version, 7) for version in versions["", name]})))
        lines.append(row(name, opsets, [at for at in counted if name in cases[at].operators]))
    lines.append(row(f"**all, in onnx {onnx.__version__}**", "", counted))
    table = "\n".join(lines)
    PAGE.write_text(re.sub(r"(?s)(<!-- operators -->).*(<!-- end -->)", rf"\1\n{table}\n\2", PAGE.read_text()))


@click.command(help=__doc__)
@click.option("--target", "engines", multiple=True, type=click.Choice(["cpu", "opencl", "interpreter"]))
@click.option("--match", default="", help="Run only the cases whose names hold this regular expression.")
@click.option("--jobs", default=2, type=click.IntRange(1), show_default=True)
@click.option("--write-docs", is_flag=True, help="Write the table of operators.")
@click.option("--all", "of_all", is_flag=True, help="Take every case that ONNX Runtime passes, whatever its operators.")
def main(engines, match, jobs, write_docs, of_all):
    if write_docs and (match or of_all):
        raise click.UsageError("--write-docs needs just the cases of our operators")
    peer = _by_onnx_runtime if of_all else _by_reference
    cases = [case for case in load_cases(None if of_all else OPERATORS) if re.search(match, case.name)]
    verdicts = {engine: [] for engine in engines or ["cpu"]}
    for engine, found in verdicts.items():
        with ProcessPoolExecutor(jobs) as pool:
            for case, (verdict, reason) in zip(cases, pool.map(partial(judge, engine, peer=peer), cases), strict=True):
                found.append(verdict)
                if verdict != "passed":
                    click.echo(f"{engine}: {case.name}: {verdict} {reason[:300]}")
        counts = Counter(found)
        share = counts["passed"] / max(len(cases) - counts["left out"], 1)
        click.echo(
            f"{engine}: {len(cases)} cases: {', '.join(f'{counts[v]} {v}' for v in VERDICTS)} ({share:.1%} pass)"
        )
    if write_docs:
        write_table(cases, verdicts)
    raise SystemExit(any({"wrong", "crashed"} & set(found) for found in verdicts.values()))


if __name__ == "__main__":
    main()
