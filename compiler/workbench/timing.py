"""Times calls against each other, and says on what."""

import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from sketchfuse.ir.types import Array
from sketchfuse.runtime.model import KernelTime, Model
from sketchfuse.runtime.observing import Replay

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


Rounds = list[list[float]]
"""The seconds of each call, round by round."""


def time_alternately(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Timing]:
    return {name: summarise(samples) for name, samples in sample_alternately(calls, rounds).items()}


def sample_alternately(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Rounds]:
    """Each call in turn, round after round, so that a change in the machine's speed touches all alike."""
    samples: dict[str, Rounds] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if len(calls) > 1:
                time.sleep(PAUSE_SECONDS)
            _sample(call, 1, WARM_UP_SECONDS)
            samples[name].append(_sample(call, CALLS_PER_ROUND, ROUND_SECONDS))
    return samples


def _sample(call: Callable[[], object], count: int, duration: float) -> list[float]:
    seconds: list[float] = []
    deadline = time.perf_counter() + duration
    while len(seconds) < count or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def summarise(samples: Rounds) -> Timing:
    seconds = [call for one_round in samples for call in one_round]
    median, lower, upper = map(float, np.percentile(seconds, [50, 25, 75]))
    return Timing(median, lower, upper, len(seconds))


def ratio_interval(samples: Rounds, baseline: Rounds) -> tuple[float, float] | None:
    """The 95% confidence interval of the ratio of two medians; None for a single round.

    The calls of one round see the same machine, so they count as one observation. The width is Student's, from the
    logarithms of the rounds' own ratios.
    """
    pairs = zip(samples, baseline, strict=True)
    logarithms = [math.log(statistics.median(own) / statistics.median(other)) for own, other in pairs]
    if len(logarithms) < 2:
        return None
    margin = math.exp(_student(len(logarithms) - 1) * statistics.stdev(logarithms) / math.sqrt(len(logarithms)))
    ratio = summarise(samples).median / summarise(baseline).median
    return ratio / margin, ratio * margin


def _student(freedom: int) -> float:
    """The 97.5th percentile. The series is within 0.1% past the table."""
    table = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365)
    if freedom <= len(table):
        return table[freedom - 1]
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3


@dataclass(frozen=True)
class Clocks:
    """In seconds, from any start."""

    wall: float
    others: float
    """What other processes, and other guests of the host, have taken of the CPUs that this process may use."""

    @staticmethod
    def now() -> "Clocks":
        ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        lines = (line.split() for line in Path("/proc/stat").read_text().splitlines())
        # The columns are user, nice, system, idle, iowait, irq, softirq and steal.
        ticks = sum(int(fields[column]) for fields in lines if fields[0] in ours for column in (1, 2, 3, 6, 7, 8))
        return Clocks(time.perf_counter(), ticks / os.sysconf("SC_CLK_TCK") - time.process_time())

    def others_share_since(self, earlier: "Clocks") -> float:
        """From 0 to 1."""
        share = (self.others - earlier.others) / (self.wall - earlier.wall) / len(os.sched_getaffinity(0))
        return min(max(share, 0), 1)


def profile_kernels(model: Model, inputs: Mapping[str, Array], rounds: int) -> list[dict[str, Any]]:
    """Each kernel with its median time and its rates, in the order of running."""
    runs: list[list[KernelTime]] = []
    replay = Replay(model, inputs)
    _sample(replay.profile, 1, WARM_UP_SECONDS)
    _sample(lambda: runs.append(replay.profile()), rounds * CALLS_PER_ROUND, rounds * ROUND_SECONDS)
    kernels = []
    for samples in zip(*runs, strict=True):
        kernel, seconds = samples[0], statistics.median(sample.seconds for sample in samples)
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
