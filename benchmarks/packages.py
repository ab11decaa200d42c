"""What a package costs to ship and to keep running: size, start-up, memory, idle time, threads and ranges."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import click
import numpy as np

from sketchfuse.compiler import compile
from sketchfuse.compiler.workbench.timing import time_alternately
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import hardware

from . import engines, suite
from .inputs import tokens

SMALL_MODEL = """
model small(x: f32[8, 256]) -> (y) {
  w = weight f32[256, 256] seeded
  y = softmax(inner_product(sigmoid(inner_product(x, w)), w))
}
"""
RANGES = {"batch_size": "1..16", "sequence_length": "1..512"}


def process_seconds(command, folder):
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def resident_kibibytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 10


def resnet(folder):
    case = suite.case("resnet50")
    package = compile(case.path, folder / "resnet50", shapes=case.shapes)
    yield "ResNet-50's shared library", f"{(package / 'libmodel.so').stat().st_size >> 10} KiB"
    yield "its static library", f"{(package / 'libmodel.a').stat().st_size >> 10} KiB"
    yield "its weights", f"{(package / 'model.weights').stat().st_size >> 20} MiB"

    build = ["cc", "-O2", "example.c", "libmodel.a", "-lm", "-lpthread", "-ldl"]
    subprocess.run(build, cwd=package, check=True)
    first = statistics.median(process_seconds(["./a.out"], package) for _ in range(9))
    yield "example.c from start to exit, files in the page cache", f"{first * 1e3:.0f} ms"

    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(everywhere)[:2])
    models = {
        "2 threads": load(package, threads=2),
        "8 threads": load(package, threads=8),
        "2 threads, weights copied": load(package, threads=2, copy_weights=True),
    }
    timings = time_alternately({name: partial(model.run, case.inputs) for name, model in models.items()}, rounds=5)
    os.sched_setaffinity(0, everywhere)
    for name, timing in timings.items():
        yield f"a run on two cores, {name}", f"{timing.median * 1e3:.1f} ms"

    models["8 threads"].run(case.inputs)
    start = time.process_time()
    time.sleep(2)
    yield "CPU time in the 2 s after a run", f"{(time.process_time() - start) * 1e3:.1f} ms"


def small(folder):
    (folder / "small.sf").write_text(SMALL_MODEL)
    with load(compile(folder / "small.sf", folder / "small")) as model:
        inputs, resident = {"x": np.ones((8, 256), np.float32)}, []
        for count in (1000, 100_000):
            for _ in range(count):
                model.run(inputs)
            resident.append(resident_kibibytes())
    yield "growth in memory over 100,000 runs of a small model", f"{resident[1] - resident[0]} KiB"
    importing = [process_seconds([sys.executable, "-c", "import sketchfuse.runtime"], folder) for _ in range(5)]
    yield "starting Python and importing the loader", f"{statistics.median(importing) * 1e3:.0f} ms"


def ranges(folder):
    case = suite.case("minilm")
    models = {
        "static": load(compile(case.path, folder / "static", shapes=case.shapes), threads=2),
        "ranges": load(compile(case.path, folder / "ranges", dims=RANGES), threads=2),
    }
    for batch, length in ((1, 1), (5, 33), (16, 7), (1, 512), (3, 129)):
        inputs = tokens(batch, length, seed=batch)
        error = engines.relative_error(models["ranges"].run(inputs), engines.reference(case.path, inputs))
        yield f"MiniLM for 1..16 x 1..512 tokens: error at {batch}x{length}", f"{error:.1e}"
    timings = time_alternately({name: partial(model.run, case.inputs) for name, model in models.items()}, rounds=9)
    static, ranged = timings["static"].median, timings["ranges"].median
    yield "its time at 1x128", f"{ranged * 1e3:.2f} ms, {ranged / static - 1:+.0%} on static shapes"


def opencl(folder):
    case = suite.case("resnet18")
    package = compile(case.path, folder / "opencl", target="opencl", shapes=case.shapes)
    # This fills the cache, and lends its context to the timed loads.
    with load(package) as first:
        first.run(case.inputs)
        loads = [timeit.timeit(lambda: load(package, share=first), number=1) for _ in range(5)]
        yield f"loading ResNet-18 on {first.device}: warm cache, given a context", f"{statistics.median(loads):.3f} s"


PARTS = {part.__name__: part for part in (resnet, small, ranges, opencl)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts):
    if not shutil.which("cc"):
        raise click.ClickException("this needs a C compiler named cc, to build example.c as a user would")
    click.echo(f"{hardware()}\n\n| what | measured |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for part in parts or PARTS:
            for what, measured in PARTS[part](Path(folder)):
                click.echo(f"| {what} | {measured} |")


if __name__ == "__main__":
    main()
