"""Simulates the share of a machine's cores that a model's task counts can keep busy.

This is a simulation, not a timing on that many cores. Each launch is timed on one thread, and its tasks are taken to
be equal, so on N cores it lasts time x ceil(tasks / N) / tasks. Memory bandwidth and synchronisation are left out.

Up to 16 cores, models are compiled with the default options; for more, with `cores=N`.
"""

import math
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click

from sketchfuse.codegen.target.cpu import MANY_CORES
from sketchfuse.compiler import compile
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import hardware

from . import accuracy, suite

MODELS = ("resnet18", "resnet50", "minilm", "detector")


@dataclass(frozen=True)
class Launch:
    kernel: str
    seconds: float
    """On one thread."""
    tasks: int

    def seconds_on(self, cores):
        return self.seconds * math.ceil(self.tasks / cores) / self.tasks if self.tasks else 0.0

    def idle_seconds(self, cores):
        """Of the average core."""
        return self.seconds_on(cores) - self.seconds / cores


def measure(package, inputs, runs):
    """Every launch, with its median time."""
    with load(package, threads=1) as model:
        model.run(inputs)
        profiles = [
            [(kernel, launch) for kernel, launches in model._profile_launches(inputs) for launch in launches]
            for _ in range(runs)
        ]
    measured = []
    for samples in zip(*profiles, strict=True):
        kernel, first = samples[0]
        seconds = statistics.median(launch.seconds for _, launch in samples)
        measured.append(Launch(f"{kernel['name']} ({kernel['schedule']})", seconds, first.tasks))
    return measured


def busy(launches, cores):
    return sum(launch.seconds for launch in launches) / (cores * sum(launch.seconds_on(cores) for launch in launches))


def losses(launches, cores, count):
    """Table rows for the launches that leave most of the machine's time idle."""
    total = sum(launch.seconds_on(cores) for launch in launches)
    for launch in sorted(launches, key=lambda launch: -launch.idle_seconds(cores))[:count]:
        idle = launch.idle_seconds(cores) / total
        yield f"| {idle:.1%} | {launch.tasks} | {1e3 * launch.seconds:.3f} | {launch.kernel} |"


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice([*suite.SUITE, *suite.EXTRA, *accuracy.TASKS]))
@click.option("--cores", "core_counts", multiple=True, default=(16, 64), type=click.IntRange(1), show_default=True)
@click.option("--runs", default=9, type=click.IntRange(1), show_default=True)
@click.option("--losses", "listed", default=0, type=click.IntRange(0), help="List this many launches that lose most.")
def main(models, core_counts, runs, listed):
    click.echo(f"Simulated from one-thread times on {hardware()}.\n")
    click.echo("| model | cores | busy | one thread, ms | simulated, ms |\n|:--|--:|--:|--:|--:|")
    details = []
    for case in map(accuracy.case, models or MODELS):
        for cores in core_counts:
            options = {"cores": cores} if cores > MANY_CORES else {}
            with tempfile.TemporaryDirectory() as folder:
                package = compile(case.path, Path(folder, "package"), shapes=case.shapes, **options)
                launches = measure(package, case.inputs, runs)
            alone, spread = (1e3 * sum(launch.seconds_on(count) for launch in launches) for count in (1, cores))
            click.echo(f"| {case.name} | {cores} | {busy(launches, cores):.0%} | {alone:.2f} | {spread:.3f} |")
            if listed:
                details.append(f"\n{case.name} on {cores} cores\n")
                details.append("| idle, of the whole run | tasks | one thread, ms | kernel |\n|--:|--:|--:|:--|")
                details += losses(launches, cores, listed)
    for line in details:
        click.echo(line)


if __name__ == "__main__":
    main()
