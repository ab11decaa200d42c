"""The command that checks a model's numbers."""

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.types import Array, DType, TensorType
from sketchfuse.runtime import Model
from sketchfuse.runtime.observing import difference

from ..workbench import tensors
from ..workbench.reproducer import write_reproducer
from ..workbench.verify import (
    Culprit,
    check_interpretable,
    default_tolerance,
    find_cause,
    largest_difference,
    tolerance_for,
)
from . import flags
from .subject import compiled, graphs_of, inputs_of, package, package_inputs
from .terminal import say

MISMATCH = 1


@click.command()
@click.argument("subject", type=flags.PATH, metavar="DIR|MODEL")
@flags.inputs
@click.option("--expect", multiple=True, metavar="OUT.npz", help="The right outputs. By default the interpreter's.")
@click.option("--tolerance", type=click.FloatRange(0), metavar="T", help="Relative L2 error. By default 1e-4 for f32.")
@click.option("--reproducer", type=flags.PATH, metavar="FILE.sf", help="Where a wrong kernel is written.")
@flags.placing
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
    options, placement = flags.options_of(given), flags.placement_of(given)
    graphs = graphs_of(subject, options)
    # Seeded inputs try every variant; files hold the data for one.
    tried = graphs[:1] if files or expect else graphs
    cases = [inputs_of(files, tensors.example_of_graph(graph)) for graph in tried]
    expected = _expected(expect, list(graphs[0].outputs))
    for graph in () if expected else tried:
        check_interpretable(graph)
    if tolerance is None:
        tolerance = tolerance_for(graphs[0], options)
    with compiled(graphs, options, placement) as model:
        for inputs in cases:
            outputs = model.run(inputs)
            graph = next(each for each in graphs if tensors.takes(each, inputs))
            if not _agree(outputs, expected or interpret(graph, inputs), tolerance, bool(expected)):
                if expected and largest_difference(outputs, interpret(graph, inputs)) <= tolerance:
                    say("The interpreter agrees with the compiled model, so look at the inputs and the expected file.")
                else:
                    _say_cause(find_cause(graph, options, inputs, outputs, tolerance, placement), reproducer)
                return MISMATCH
    return 0


def _verify_package(
    folder: Path, expect: Sequence[str], tolerance: float | None, reproducer: Path | None, given: Mapping[str, Any]
) -> int:
    with package(folder, given) as model:
        if not expect or reproducer:
            raise UserError(
                f"{folder} is a package, which holds no graph to interpret or reproduce; "
                "give only --input and --expect, or verify the model's file"
            )
        expected = _expected(expect, list(model.outputs))
        outputs = model.run(package_inputs(model, given))
    if _agree(outputs, expected, _tolerance_of(model) if tolerance is None else tolerance, True):
        return 0
    say("To find the kernel, run `sketchfuse verify` on the model's file, with the options that built this package.")
    return MISMATCH


def _expected(files: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    expected = tensors.read_arrays(files, names, "output")
    if files and not expected:
        raise UserError(f"--expect: {files[0]} holds no arrays")
    return expected


def _tolerance_of(model: Model) -> float:
    return default_tolerance({DType.of(each.dtype) for each in (*model.inputs.values(), *model.outputs.values())})


def _agree(outputs: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float, is_given: bool) -> bool:
    errors = {name: difference(outputs[name], array) for name, array in expected.items()}
    for name, array in outputs.items():
        if name not in expected:
            finding = "not checked"
        elif array.shape != expected[name].shape:
            finding = f"MISMATCH, expected {TensorType.of(expected[name])}"
        elif errors[name] == float("inf"):
            finding = "MISMATCH, in elements that must be equal: integers, NaNs or infinities"
        else:
            finding = f"{'ok' if errors[name] <= tolerance else 'MISMATCH'}, relative error {errors[name]:.1e}"
        say(f"{name} {TensorType.of(array)}: {finding}")
    agree = all(error <= tolerance for error in errors.values())
    reference = "the expected outputs" if is_given else "the interpreter"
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
