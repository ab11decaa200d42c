"""Times calls against each other, and says on what."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

import numpy as np

from sketchfuse.ir.types import Array
from sketchfuse.runtime.model import KernelTime, Model

PAUSE_SECONDS = 0.25
"""An engine's idle threads spin for a while, and would take the next one's cores."""
WARM_UP_SECONDS = 0.05
ROUND_SECONDS = 0.1
CALLS_PER_ROUND = 5
"""A round lasts until it has both this many calls and `ROUND_SECONDS`."""


@dataclass(frozen=True)
class Timing:
    """Seconds per call: the median, and the quartiles as its spread."""

    median: float
    lower_quartile: float
    upper_quartile: float
    calls: int


def time_alternately(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Timing]:
    """Each call in turn, round after round, so that a change in the machine's speed touches all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if len(calls) > 1:
                time.sleep(PAUSE_SECONDS)
            _sample(call, 1, WARM_UP_SECONDS)
            samples[name] += _sample(call, CALLS_PER_ROUND, ROUND_SECONDS)
    return {name: _summarise(seconds) for name, seconds in samples.items()}


def _sample(call: Callable[[], object], count: int, duration: float) -> list[float]:
    seconds: list[float] = []
    deadline = time.perf_counter() + duration
    while len(seconds) < count or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def _summarise(seconds: list[float]) -> Timing:
    median, lower, upper = map(float, np.percentile(seconds, [50, 25, 75]))
    return Timing(median, lower, upper, len(seconds))


def profile_kernels(model: Model, inputs: Mapping[str, Array], rounds: int) -> list[dict[str, Any]]:
    """Each kernel with its median time and its rates, in the order of running."""
    runs: list[list[KernelTime]] = []
    _sample(lambda: model.profile(inputs), 1, WARM_UP_SECONDS)
    _sample(lambda: runs.append(model.profile(inputs)), rounds * CALLS_PER_ROUND, rounds * ROUND_SECONDS)
    kernels = []
    for samples in zip(*runs, strict=True):
        kernel, seconds = samples[0], statistics.median(each.seconds for each in samples)
        rate = 1e-9 / seconds if seconds else 0.0
        rates = {"gflops_per_second": kernel.flops * rate, "gigabytes_per_second": kernel.bytes * rate}
        kernels.append(asdict(kernel) | {"seconds": seconds} | rates)
    return kernels


def versions(others: Iterable[str] = ()) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("sketchfuse", "apache-tvm", *others):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found
