"""What checking and timing a model need, with or without the compiler."""

import os
import platform
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from .model import Array, Model


def difference(actual: Array, expected: Array) -> float:
    """Relative L2 error. Against all zeros it is absolute, as in the runner.

    It is infinite if shapes, integers, NaNs or infinities differ at all.
    """
    if actual.shape != expected.shape:
        return np.inf
    if actual.dtype.kind in "biu":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return np.inf
    if np.array_equal(ours[finite], theirs[finite]):
        return 0.0
    with np.errstate(all="ignore"):
        scale = np.abs(theirs[finite]).max() or 1.0
        error, size = (np.linalg.norm(each[finite] / scale) for each in (ours - theirs, theirs))
        return float(error / (size or 1.0))


def resident_call(model: Model, inputs: Mapping[str, Array]) -> Callable[[], object]:
    """One run of an OpenCL model, to its end, with no copy to or from the device."""
    arrays = {name: model.to_device(array) for name, array in inputs.items()}
    outputs = model.enqueue(arrays)

    def call() -> None:
        model.enqueue(arrays, outputs)
        model.finish()

    return call


def hardware() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{found[1] if found else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
