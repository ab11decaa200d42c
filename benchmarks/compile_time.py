"""Times `sketchfuse compile` from this checkout against another, given as a folder or a git revision.

The two take turns. Each time is a whole process's, with the C toolchain's part of the cache warm.
"""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click
import onnx
from onnx import numpy_helper

from . import suite

ROOT = Path(__file__).parents[1]
PACKAGES = ("ir", "runtime", "codegen", "compiler")
TOOLCHAIN = ("objects", "zig")
"""The parts of the cache that stay warm."""
CASES = ("empty cache", "one weight changed")


@dataclass(frozen=True)
class Checkout:
    """A copy of the sources, compiled to bytecode as pip would, with a cache of its own."""

    folder: Path

    @staticmethod
    def of(source, folder):
        sources = folder / "sketchfuse"
        sources.mkdir(parents=True)
        if Path(source).is_dir():
            for package in PACKAGES:
                shutil.copytree(Path(source, package), sources / package)
        else:
            archive = subprocess.run(["git", "archive", source, *PACKAGES], cwd=ROOT, capture_output=True, check=False)
            if archive.returncode:
                raise click.ClickException(f"{source} is neither a folder nor a revision: {archive.stderr.decode()}")
            subprocess.run(["tar", "x"], input=archive.stdout, cwd=sources, check=True)
        compileall.compile_dir(sources, quiet=1)
        return Checkout(folder)

    def compile(self, model, *flags):
        """The seconds that it took, and the last line of its standard error, which gives the stages."""
        environment = os.environ | {"PYTHONPATH": str(self.folder), "XDG_CACHE_HOME": str(self.folder / "cache")}
        command = [sys.executable, "-m", "sketchfuse.compiler", "compile", model, "-o", "package", *flags]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise click.ClickException(done.stderr.strip()[-2000:])
        return time.perf_counter() - start, done.stderr.strip().rpartition("\n")[2]

    def empty_cache(self):
        for part in (self.folder / "cache/sketchfuse").iterdir():
            if part.name not in TOOLCHAIN:
                shutil.rmtree(part)


def with_a_weight_changed(path, changed):
    model = onnx.load(path)
    largest = max(model.graph.initializer, key=lambda tensor: tensor.ByteSize())
    largest.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(largest), largest.name))
    onnx.save(model, changed)
    return changed


def measure(case, checkouts, folder, target, rounds):
    """For each of CASES, each checkout's results."""
    shapes = [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in case.shapes.items()]
    models = case.path, with_a_weight_changed(case.path, folder / "changed.onnx")
    results = {name: {checkout: [] for checkout in checkouts} for name in CASES}
    for number in range(rounds):
        for checkout in checkouts[:: -1 if number % 2 else 1]:
            checkout.empty_cache()
            for name, model in zip(CASES, models, strict=True):
                results[name][checkout].append(checkout.compile(model, "--target", target, *shapes))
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
