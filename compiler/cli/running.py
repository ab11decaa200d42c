"""The commands that run and time a model."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import numpy as np

from sketchfuse.ir.types import TensorType
from sketchfuse.runtime.observing import Replay, hardware, resident_call

from ..driver.tensors import summarised, write_arrays
from ..system.wording import counted
from ..workbench import timing
from . import flags
from .subject import opened, profiled
from .terminal import duration, say, say_json, say_table

_SHOWN_ELEMENTS = 8


@click.command()
@click.argument("subject", type=flags.PATH, metavar="DIR|MODEL")
@flags.inputs
@flags.written("-o", "--output", metavar="OUT.npz", help="Save the outputs by name.")
@flags.loading
@flags.compiling
def run(subject: Path, output: Path | None, **given: Any) -> None:
    """Run a package, or compile a model and run that."""
    with opened(subject, given) as (model, inputs):
        outputs = Replay(model, inputs).results()
    if output:
        write_arrays(output, outputs)
    for name in model.outputs:
        array = outputs[name]
        first = np.array2string(array.reshape(-1)[:_SHOWN_ELEMENTS], max_line_width=1000, precision=5)[1:-1].split()
        say(f"{name} {TensorType.of(array)}: {' '.join(first)}{' ...' if array.size > _SHOWN_ELEMENTS else ''}")
    if model.state:
        kept = {name: TensorType.of(array) for name, array in outputs.items() if name not in model.outputs}
        say(f"State: {summarised(kept)}")


@click.command()
@click.argument("subject", type=flags.PATH, metavar="DIR|MODEL")
@flags.inputs
@click.option("--profile", is_flag=True, help="Time each kernel too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@flags.rounds
@flags.loading
@flags.compiling
def bench(subject: Path, profile: bool, as_json: bool, rounds: int, **given: Any) -> None:
    """Time a package or a model."""
    with opened(subject, given) as (model, inputs):
        calls: dict[str, Callable[[], object]] = {"call": Replay(model, inputs).run}
        if model.device is not None:
            calls["resident"] = resident_call(model, inputs)
        timings = timing.time_alternately(calls, rounds)
        kernels = profiled(model, inputs, rounds) if profile else []
    machine = model.device or hardware()
    if as_json:
        report = {"hardware": machine, "threads": model.threads, "versions": timing.versions()}
        report |= {f"{name}_seconds": asdict(measured) for name, measured in timings.items()}
        say_json(report | ({"kernels": kernels} if profile else {}))
        return
    if profile:
        _say_profile(kernels)
    say(f"{subject} on {machine}" + (f", {counted(model.threads, 'thread')}" if model.threads else ""))
    for name, measured in timings.items():
        spread = f"quartiles {duration(measured.lower_quartile)} and {duration(measured.upper_quartile)}"
        what = "per call" if name == "call" else "with inputs and outputs on the device"
        say(f"  {duration(measured.median)} {what} (median of {measured.calls}; {spread})")


def _say_profile(kernels: list[dict[str, Any]]) -> None:
    total = sum(kernel["seconds"] for kernel in kernels) or 1
    rows = (
        (
            kernel["name"],
            duration(kernel["seconds"]),
            f"{kernel['seconds'] / total:.1%}",
            duration(kernel["estimated_seconds"]),
            "-" if kernel["tasks"] is None else str(kernel["tasks"]),
            f"{kernel['gflops_per_second']:.1f}",
            f"{kernel['gigabytes_per_second']:.1f}",
            ", ".join(kernel["nodes"]),
        )
        for kernel in kernels
    )
    say_table(("Kernel", ">Time", ">Share", ">Estimate", ">Tasks", ">GFLOP/s", ">GB/s", "Source nodes"), rows)
    say("")
