"""Times models compiled by this checkout against the same from another, given as a folder or a git revision."""

import operator
import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import click

from sketchfuse.runtime import load
from sketchfuse.runtime.observing import hardware

from . import engines, suite
from .checkouts import ROOT, Checkout

PAUSE_SECONDS = 0.003
"""Our pool's threads stop spinning well within this, so rounds can be short enough to see the same machine."""


def paired(ours, theirs, seconds):
    """Each call's median time, and the median of the rounds' speed ratios."""

    def one_round(call):
        time.sleep(PAUSE_SECONDS)
        call()
        return min(timeit.repeat(call, number=1, repeat=2))

    rounds, deadline = [], time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        rounds.append((one_round(ours), one_round(theirs)))
    own, others = zip(*rounds, strict=True)
    return statistics.median(own), statistics.median(others), statistics.median(map(operator.truediv, others, own))


def measure(case, checkouts, threads, seconds):
    """As `paired`, and how far apart the outputs are."""
    for checkout in checkouts:
        checkout.compile(case.path, *case.shape_flags)
    with (
        load(checkouts[0].folder / "package", threads) as ours,
        load(checkouts[1].folder / "package", threads) as theirs,
    ):
        calls = partial(ours.run, case.inputs), partial(theirs.run, case.inputs)
        return *paired(*calls, seconds), engines.relative_error(calls[0](), calls[1]())


@click.command(help=__doc__)
@click.argument("other")
@suite.models_argument
@click.option("--threads", default=2, type=click.IntRange(1), show_default=True)
@click.option("--seconds", default=6, type=click.IntRange(1), show_default=True, help="Of timing, for each model.")
def main(other, models, threads, seconds):
    click.echo(f"{hardware()}\n\n| model | ours, ms | {other}, ms | speed ratio | difference |\n|:--|--:|--:|--:|--:|")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        checkouts = Checkout.of(ROOT, Path(folder, "ours")), Checkout.of(other, Path(folder, "theirs"))
        for case in map(suite.case, suite.names_of(models)):
            ours, theirs, ratio, error = measure(case, checkouts, threads, seconds)
            ratios.append(ratio)
            click.echo(f"| {case.name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ratios[-1]:.2f} | {error:.0e} |")
    click.echo(f"| geomean | | | {statistics.geometric_mean(ratios):.3f} | |")


if __name__ == "__main__":
    main()
