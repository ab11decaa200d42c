"""The command that checks a model's numbers."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.types import Array, DType, TensorType
from sketchfuse.runtime import Model, PackageError
from sketchfuse.runtime.observing import Replay, difference

from ..driver import api, tensors
from ..driver.loading import LoadOptions
from ..driver.options import Options
from ..driver.reproducer import write_reproducer
from ..workbench.reference import Reference
from ..workbench.verify import (
    NO_SINGLE_FAULT,
    Culprit,
    check_interpretable,
    default_tolerance,
    find_cause,
    largest_difference,
    tolerance_for,
    without_winograd,
)
from . import flags
from .subject import compiled, graph_inputs, graphs_of, package, package_inputs
from .terminal import say

MISMATCH = 1


@click.command()
@click.argument("subject", type=flags.PATH, metavar="DIR|MODEL")
@flags.inputs
@click.option("--expect", multiple=True, metavar="OUT.npz", help="The right outputs. By default the interpreter's.")
@click.option("--tolerance", type=click.FloatRange(0), metavar="T", help="Relative L2 error. By default 1e-4 for f32.")
@click.option("--reproducer", type=flags.PATH, metavar="FILE.sf", help="Where a wrong kernel is written.")
@flags.loading
@flags.compiling
def verify(subject: Path, expect: Sequence[str], tolerance: float | None, reproducer: Path | None, **given: Any) -> int:
    """Check outputs, and find the first kernel that is wrong."""
    files = given["input_files"]
    if tolerance is not None and math.isnan(tolerance):
        raise UserError("--tolerance must be a number, such as 1e-4")
    if reproducer and (reproducer.exists() or reproducer.suffix.lower() != ".sf"):
        raise UserError(f"--reproducer: name a .sf file that does not exist yet, not {reproducer}")
    if subject.is_dir():
        return _verify_package(subject, expect, tolerance, reproducer, given)
    flags.warn_of_unkept_package(given)
    options, loading = flags.options_of(given), flags.load_options_of(given)
    graphs = graphs_of(subject, options)
    # Seeded inputs try every variant; files hold the data for one.
    tried = [graphs[api.first_asked_for(graphs, options)]] if files or expect else graphs
    cases = [graph_inputs(files, graph) for graph in tried]
    expected = _expected(expect, list(graphs[0].outputs))
    for graph in () if expected else tried:
        check_interpretable(graph)
    ordinary = tolerance_for(graphs[0], options)
    tolerance = ordinary if tolerance is None else tolerance
    with compiled(graphs, options, loading) as model:
        inquiry = _Inquiry(model, options, loading, tolerance, reproducer)
        for inputs in cases:
            outputs = Replay(model, inputs).results()
            ran = tensors.graph_that_runs(graphs, inputs)
            assert ran is not None
            reference = Reference(ran, inputs, ordinary)
            has_flips = inquiry.is_only_flips(reference, outputs, expected)
            if _agree(outputs, expected or reference.plain, tolerance, is_given=bool(expected), has_flips=has_flips):
                continue
            if expected:
                inquiry.explain_expected(reference, outputs, expected)
            if expected or not inquiry.is_only_rounding(reference, outputs):
                return MISMATCH
    return 0


@dataclass(frozen=True)
class _Inquiry:
    """Finds and says why a compiled model's outputs differ."""

    model: Model
    options: Options
    loading: LoadOptions
    tolerance: float
    reproducer: Path | None

    def is_only_flips(self, reference: Reference, outputs: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
        """Whether a quantised model's outputs differ, but every kernel is right up to which way near ties round."""
        if not reference.quantises or largest_difference(outputs, expected or reference.plain) <= self.tolerance:
            return False
        return (
            reference.accepts(expected, self.tolerance)
            and find_cause(reference, self.options, outputs, self.tolerance, self.loading) is None
        )

    def explain_expected(
        self, reference: Reference, outputs: Mapping[str, Array], expected: Mapping[str, Array]
    ) -> None:
        if reference.error(outputs) > self.tolerance:
            if self.is_only_rounding(reference, outputs) and not reference.accepts(expected, self.tolerance):
                say("Rounding does not explain the expected outputs, so look at the inputs and the expected file.")
        elif reference.accepts(expected, self.tolerance) and reference.error(expected) > reference.ordinary:
            self._say_ill_conditioned(reference, outputs, expected)
        else:
            say("The interpreter agrees with the compiled model, so look at the inputs and the expected file.")

    def is_only_rounding(self, reference: Reference, outputs: Mapping[str, Array]) -> bool:
        """Prints the cause of the difference from the interpreter, and says whether that is rounding alone."""
        cause = find_cause(reference, self.options, outputs, self.tolerance, self.loading)
        if cause is None and (hidden := self._fault_on_seeded_inputs(reference)):
            say("Rounding could explain that, but not what happens on seeded inputs.")
            _say_cause(hidden, self.reproducer)
        elif cause is None:
            self._say_ill_conditioned(reference, outputs, reference.plain)
            return True
        elif not self._is_winograd(reference, cause):
            _say_cause(cause, self.reproducer)
        else:
            if isinstance(cause, Culprit):
                _say_cause(cause, self.reproducer)
            say(
                "Winograd's algorithm is the cause: with `--disable winograd` the outputs agree. It rounds more, and "
                "spreads a NaN, an infinity or the error of a huge value across its tile."
            )
        return False

    def _fault_on_seeded_inputs(self, reference: Reference) -> Culprit | str | None:
        """The rounding errors of the user's inputs may be large enough to hide a fault."""
        types = {name: TensorType.of(array) for name, array in reference.inputs.items()}
        floats = tensors.seeded({name: type for name, type in types.items() if type.dtype.is_float})
        seeded = replace(reference, inputs={**reference.inputs, **floats})
        if all(np.array_equal(array, reference.inputs[name]) for name, array in floats.items()):
            return None
        try:
            outputs = Replay(self.model, seeded.inputs).results()
        except PackageError:
            return None  # The model makes indices of its floats.
        if seeded.error(outputs) <= self.tolerance:
            return None
        cause = find_cause(seeded, self.options, outputs, self.tolerance, self.loading)
        return None if cause is None or cause is NO_SINGLE_FAULT or self._is_winograd(seeded, cause) else cause

    def _is_winograd(self, reference: Reference, cause: Culprit | str) -> bool:
        if (options := without_winograd(reference.graph, self.options, cause)) is None:
            return False
        with compiled([reference.graph], options, self.loading) as model:
            return reference.accepts(Replay(model, reference.inputs).results(), self.tolerance)

    def _say_ill_conditioned(
        self, reference: Reference, outputs: Mapping[str, Array], others: Mapping[str, Array]
    ) -> None:
        whose = "the interpreter" if others is reference.plain else "the expected file"
        for name, other in others.items():
            if difference(outputs[name], other) > self.tolerance:
                ours, theirs = (difference(array, reference.exact[name]) for array in (outputs[name], other))
                say(f"{name}: against float64, the compiled model errs by {ours:.1e}, and {whose} by {theirs:.1e}")
        say("The model is ill-conditioned on these inputs: rounding alone explains this, and no kernel is at fault.")


def _verify_package(
    folder: Path, expect: Sequence[str], tolerance: float | None, reproducer: Path | None, given: Mapping[str, Any]
) -> int:
    with package(folder, given) as model:
        if not expect or reproducer:
            raise UserError(
                f"{folder} is a package, which holds no graph to interpret or reproduce; "
                "give only --input and --expect, or verify the model's file"
            )
        expected = _expected(expect, [*model.outputs, *(entry["output"] for entry in model.manifest.get("state", []))])
        outputs = Replay(model, package_inputs(model, given)).results()
    if _agree(outputs, expected, _tolerance_of(model) if tolerance is None else tolerance, is_given=True):
        return 0
    say("To find the kernel, run `sketchfuse verify` on the model's file, with the options that built this package.")
    return MISMATCH


def _expected(files: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    expected = tensors.read_arrays(files, names, "output")
    if files and not expected:
        raise UserError(f"--expect: {files[0]} holds no arrays")
    return expected


def _tolerance_of(model: Model) -> float:
    return default_tolerance({DType.of(port.dtype) for port in (*model.inputs.values(), *model.outputs.values())})


def _agree(
    outputs: Mapping[str, Array],
    expected: Mapping[str, Array],
    tolerance: float,
    *,
    is_given: bool,
    has_flips: bool = False,
) -> bool:
    """Prints how each output compares. `is_given` says that the expected ones are the user's, not the interpreter's."""
    errors = {name: difference(outputs[name], array) for name, array in expected.items()}
    for name, array in outputs.items():
        if name not in expected:
            finding = "not checked"
        elif array.shape != expected[name].shape:
            finding = f"MISMATCH, expected {TensorType.of(expected[name])}"
        elif has_flips and errors[name] > tolerance:
            error = difference(array.astype(np.float64), expected[name].astype(np.float64))
            finding = f"ok, relative error {error:.1e} from flipped roundings"
        elif errors[name] == float("inf"):
            finding = "MISMATCH, in elements that must be equal: integers, NaNs or infinities"
        else:
            finding = f"{'ok' if errors[name] <= tolerance else 'MISMATCH'}, relative error {errors[name]:.1e}"
        say(f"{name} {TensorType.of(array)}: {finding}")
    agree = all(error <= tolerance for error in errors.values())
    reference = "the expected outputs" if is_given else "the interpreter"
    if has_flips:
        say(f"Agrees with {reference}, but for numbers that lie between two codes and may round to either.")
        return True
    say(f"{'Agrees' if agree else 'Does not agree'} with {reference} within {tolerance:g}.")
    return agree


def _say_cause(cause: Culprit | str, reproducer: Path | None) -> None:
    if isinstance(cause, str):
        say(cause)
        return
    step = cause.step
    path = write_reproducer(step, cause.inputs, reproducer)
    say(f"The first kernel that differs is {step.name}, by {cause.error:.1e}, under {step.schedule}.")
    say(f"It covers {', '.join(step.origins)}. To run it alone, add your options to:")
    say("  " + shlex.join(["sketchfuse", "verify", str(path), "--input", str(path.with_suffix(".npz"))]))
