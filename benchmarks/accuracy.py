"""Compares whole models with ONNX Runtime, its optimiser off, and reports each cold compilation's time and memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from sketchfuse.runtime import load

from . import suite
from .engines import reference, relative_error

TASKS = ("vit_b16", "whisper_tiny", "detector", "unet")
TRACED = tuple(f"{name}_traced" for name in TASKS)
TOLERANCE = 1e-4
COMPILE = """
import resource, sys
from sketchfuse.compiler.cli import main
try:
    main()
finally:
    own = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
"""
"""The command line, and then the peak KiB of its largest process. Measured from here, it would include this one's."""


def case(name):
    if name not in TASKS + TRACED:
        return suite.case(name)
    path = suite.FOLDER / f"{name}.onnx"
    if not path.with_suffix(".npz").exists():
        from . import tasks  # PyTorch is needed only to build these.

        np.savez(path.with_suffix(".npz"), **tasks.write(name, path))
    with np.load(path.with_suffix(".npz")) as inputs:
        return suite.Case(name, path, dict(inputs))


def compile_cold(case, folder, target):
    """The seconds and the peak MiB of one compilation with empty caches."""
    shapes = [f"--shape={name}={'x'.join(map(str, array.shape))}" for name, array in case.inputs.items()]
    command = [sys.executable, "-c", COMPILE, "compile", case.path, "-o", folder / "package", "--target", target]
    start = time.perf_counter()
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    done = subprocess.run(command + shapes, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip()[-2000:])
    return time.perf_counter() - start, int(done.stdout.split()[-1]) / 1024


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice([*suite.SUITE, *suite.EXTRA, *TASKS, *TRACED]))
@click.option("--target", default="cpu", type=click.Choice(["cpu", "opencl"]), show_default=True)
def main(models, target):
    click.echo("| model | relative error | compile, s | peak, MiB | 1 GiB + 3 x weights, MiB |\n|---|" + "---:|" * 4)
    failures = 0
    for each in map(case, models or suite.SUITE + TASKS):
        with tempfile.TemporaryDirectory() as folder:
            try:
                seconds, peak = compile_cold(each, Path(folder), target)
            except RuntimeError as error:
                failures += 1
                click.echo(f"{each.name} did not compile: {error}", err=True)
                continue
            with load(Path(folder, "package")) as model:
                error = relative_error(model.run(each.inputs), reference(each.path, each.inputs))
        failures += not error <= TOLERANCE
        allowed = 1024 + 3 * each.path.stat().st_size / 2**20
        click.echo(f"| {each.name} | {error:.1e} | {seconds:.1f} | {peak:.0f} | {allowed:.0f} |")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
