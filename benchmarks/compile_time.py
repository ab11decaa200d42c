"""Times `sketchfuse compile` from this checkout against another, given as a folder or a git revision.

The two take turns. Each time is a whole process's, with the C toolchain's part of the cache warm.
"""

import statistics
import tempfile
from pathlib import Path

import click
import onnx
from onnx import numpy_helper

from . import suite
from .checkouts import ROOT, Checkout

CASES = ("empty cache", "one weight changed")


def with_a_weight_changed(path, changed):
    model = onnx.load(path)
    largest = max(model.graph.initializer, key=lambda tensor: tensor.ByteSize())
    largest.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(largest), largest.name))
    onnx.save(model, changed)
    return changed


def measure(case, checkouts, folder, target, rounds):
    """For each of CASES, each checkout's results."""
    models = case.path, with_a_weight_changed(case.path, folder / "changed.onnx")
    results = {name: {checkout: [] for checkout in checkouts} for name in CASES}
    for number in range(rounds):
        for checkout in checkouts[:: -1 if number % 2 else 1]:
            checkout.empty_cache()
            for name, model in zip(CASES, models, strict=True):
                results[name][checkout].append(checkout.compile(model, "--target", target, *case.shape_flags))
    return results


@click.command(help=__doc__)
@click.argument("other")
@suite.models_argument
@click.option("--target", default="cpu", type=click.Choice(["cpu", "opencl"]), show_default=True)
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
def main(other, models, target, rounds):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours, theirs = checkouts = Checkout.of(ROOT, folder / "ours"), Checkout.of(other, folder / "theirs")
        (folder / "small.sf").write_text("model small(x: f32[4]) -> (y) { y = relu(x) }")
        for checkout in checkouts:
            checkout.compile(folder / "small.sf", "--target", target)
        click.echo(f"| model | case | ours, s | {other}, s | ratio |\n|:--|:--|--:|--:|--:|")
        for case in map(suite.case, suite.names_of(models or ["resnet50"])):
            for title, results in measure(case, checkouts, folder, target, rounds).items():
                own, others = (statistics.median(seconds for seconds, _ in results[side]) for side in (ours, theirs))
                click.echo(f"| {case.name} | {title} | {own:.1f} | {others:.1f} | {own / others:.2f} |")
                click.echo(f"{case.name}, {title}: {sorted(results[ours])[rounds // 2][1]}", err=True)


if __name__ == "__main__":
    main()
