"""Times `jit` beside `jax.jit` and `torch.compile`, on array code that all three take as it is written.

The speed ratio is the faster peer's median time over ours, in alternating rounds, around the Python call. Each
takes arrays of its own kind. The error is relative L2, against NumPy in float64.
"""

import os
import statistics
import time
import timeit
from functools import partial

import click
import numpy as np

from sketchfuse.compiler import jit
from sketchfuse.compiler.workbench.timing import time_alternately, versions
from sketchfuse.runtime.observing import hardware

TOLERANCE = 1e-4


# Each workload takes the array library first, since the three spell their functions alike.
def heat(xp, u):
    inner = u[1:-1, 1:-1]
    return inner + 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner)


def corners(xp, image):
    """Harris's detector: gradients, their products blurred, and a response."""

    def blurred(plane):
        rows = plane[:-2] + plane[1:-1] + plane[2:]
        return (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9

    across, down = image[1:-1, 2:] - image[1:-1, :-2], image[2:, 1:-1] - image[:-2, 1:-1]
    xx, yy, xy = blurred(across * across), blurred(down * down), blurred(across * down)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


def distances(xp, a, b):
    return xp.sqrt(((a[:, None] - b[None]) ** 2).sum(-1))


def kernel_regression(xp, queries, points, values):
    squares = (queries**2).sum(-1)[:, None] + (points**2).sum(-1) - 2 * queries @ points.T
    weights = xp.exp(-squares / 64)
    return weights @ values / weights.sum(-1)[:, None]


def gravity(xp, positions, masses):
    offsets = positions[None] - positions[:, None]
    squares = (offsets**2).sum(-1) + 0.01
    return (offsets * (masses / (squares * xp.sqrt(squares)))[..., None]).sum(1)


def rms_norm(xp, x, gain):
    return x / xp.sqrt((x * x).mean(-1)[:, None] + 1e-6) * gain


def standardise(xp, table):
    centred = table - table.mean(0)
    return centred / xp.sqrt((centred**2).mean(0) + 1e-5)


def entropy(xp, logits):
    shifted = logits - xp.amax(logits, -1)[:, None]
    logs = shifted - xp.log(xp.exp(shifted).sum(-1))[:, None]
    return -(xp.exp(logs) * logs).sum(-1)


def adam(xp, weights, gradient, mean, deviation):
    mean = 0.9 * mean + 0.1 * gradient
    variance = 0.999 * deviation**2 + 0.001 * gradient**2
    return weights - 1e-3 * mean / (xp.sqrt(variance) + 1e-8), mean, variance


def logistic_step(xp, features, labels, weights):
    errors = 1 / (1 + xp.exp(-(features @ weights))) - labels
    return weights - 0.1 * (errors @ features) / features.shape[0]


WORKLOADS = {
    heat: [(1026, 1026)],
    corners: [(720, 1280)],
    distances: [(1000, 24), (700, 24)],
    kernel_regression: [(1000, 32), (2000, 32), (2000, 8)],
    gravity: [(1500, 3), (1500,)],
    rms_norm: [(512, 1024), (1024,)],
    standardise: [(20000, 48)],
    entropy: [(256, 8000)],
    adam: [(700, 1000)] * 4,
    logistic_step: [(20000, 100), (20000,), (100,)],
}


def ours(workload, arrays, threads):
    return partial(jit(partial(workload, np), threads=threads), *arrays)


def with_jax(workload, arrays, threads):
    """It has no setting for threads, and takes every core that the process may use."""
    import jax

    compiled, arrays = jax.jit(partial(workload, jax.numpy)), list(map(jax.numpy.asarray, arrays))
    return lambda: jax.block_until_ready(compiled(*arrays))


def with_torch(workload, arrays, threads):
    import torch

    torch.set_num_threads(threads)
    return partial(torch.compile(workload, dynamic=False), torch, *map(torch.from_numpy, arrays))


ENTRANTS = {"sketchfuse": ours, "jax": with_jax, "torch": with_torch}


def error_of(actual, wanted):
    pairs = zip(*((side if isinstance(side, tuple) else (side,)) for side in (actual, wanted)), strict=True)
    return max(np.linalg.norm(np.asarray(result) - truth) / np.linalg.norm(truth) for result, truth in pairs)


def measure(workload, peers, threads, rounds):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in WORKLOADS[workload]]
    wanted = workload(np, *(array.astype(np.float64) for array in arrays))
    calls = {name: ENTRANTS[name](workload, arrays, threads) for name in ("sketchfuse", *peers)}
    errors = {name: error_of(call(), wanted) for name, call in calls.items()}
    if wrong := [name for name, error in errors.items() if not error <= TOLERANCE]:
        raise click.ClickException(f"{workload.__name__}: the error is above {TOLERANCE:g} for {', '.join(wrong)}")
    return {name: timing.median for name, timing in time_alternately(calls, rounds).items()}, errors["sketchfuse"]


def overheads():
    """Seconds to compile a small function with TVM loaded, and for a call whose kernel does next to nothing."""
    x, gain = np.ones((2, 8), np.float32), np.ones(8, np.float32)
    jit(np.negative)(x)
    compiles = []
    for _ in range(5):
        start = time.perf_counter()
        compiled = jit(lambda x, gain: rms_norm(np, x, gain), no_cache=True)
        compiled(x, gain)
        compiles.append(time.perf_counter() - start)
    calls = timeit.repeat(lambda: compiled(x, gain), number=1000, repeat=15)
    return statistics.median(compiles), statistics.median(calls) / 1000


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([workload.__name__ for workload in WORKLOADS]))
@click.option("--peer", "peers", multiple=True, default=("jax", "torch"), type=click.Choice(["jax", "torch"]))
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True, help="Each has at least 5 calls.")
def main(names, peers, rounds):
    threads = len(os.sched_getaffinity(0))
    click.echo(f"{hardware()}, {threads} threads; " + ", ".join(map(" ".join, versions(peers).items())))
    click.echo(
        f"\n| workload | ours, ms | {' | '.join(peers)} | speed ratio | error |\n|:--|{'--:|' * (len(peers) + 3)}"
    )
    ratios = []
    for workload in WORKLOADS:
        if workload.__name__ in names or not names:
            seconds, error = measure(workload, peers, threads, rounds)
            ratios.append(min(seconds[peer] for peer in peers) / seconds["sketchfuse"])
            times = " | ".join(f"{median * 1e3:.3f}" for median in seconds.values())
            click.echo(f"| {workload.__name__} | {times} | {ratios[-1]:.2f} | {error:.0e} |")
    click.echo(f"\nSpeed ratio, geomean: {statistics.geometric_mean(ratios):.2f}")
    compiling, calling = overheads()
    click.echo(f"A small function compiles in {compiling:.2f} s, and a call of it takes {calling * 1e6:.1f} us.")


if __name__ == "__main__":
    main()
