"""Times models compiled by this checkout against the same from another, given as a folder or a git revision."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import click

from sketchfuse.compiler.workbench.timing import time_alternately
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import hardware

from . import engines, suite
from .checkouts import ROOT, Checkout


def measure(case, checkouts, threads, rounds):
    """Each side's median seconds, and how far apart their outputs are."""
    for checkout in checkouts:
        checkout.compile(case.path, *case.shape_flags)
    with (
        load(checkouts[0].folder / "package", threads) as ours,
        load(checkouts[1].folder / "package", threads) as theirs,
    ):
        calls = {"ours": partial(ours.run, case.inputs), "theirs": partial(theirs.run, case.inputs)}
        timings = time_alternately(calls, rounds)
        error = engines.relative_error(calls["ours"](), calls["theirs"]())
    return timings["ours"].median, timings["theirs"].median, error


@click.command(help=__doc__)
@click.argument("other")
@suite.models_argument
@click.option("--threads", default=2, type=click.IntRange(1), show_default=True)
@click.option("--rounds", default=9, type=click.IntRange(1), show_default=True)
def main(other, models, threads, rounds):
    click.echo(f"{hardware()}\n\n| model | ours, ms | {other}, ms | speed ratio | difference |\n|:--|--:|--:|--:|--:|")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        checkouts = Checkout.of(ROOT, Path(folder, "ours")), Checkout.of(other, Path(folder, "theirs"))
        for case in map(suite.case, suite.names_of(models)):
            ours, theirs, error = measure(case, checkouts, threads, rounds)
            ratios.append(theirs / ours)
            click.echo(f"| {case.name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ratios[-1]:.2f} | {error:.0e} |")
    click.echo(f"| geomean | | | {statistics.geometric_mean(ratios):.3f} | |")


if __name__ == "__main__":
    main()
