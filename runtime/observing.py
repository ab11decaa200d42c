"""What checking and timing a model need, with or without the compiler."""

import os
import platform
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from .model import Array, KernelTime, Model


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
        error, size = (np.linalg.norm(array[finite] / scale) for array in (ours - theirs, theirs))
        return float(error / (size or 1.0))


class Replay:
    """One run of a model, to be made many times. `inputs` may also hold the state from which it starts."""

    def __init__(self, model: Model, inputs: Mapping[str, Array]) -> None:
        self.model = model
        self.inputs = {name: array for name, array in inputs.items() if name not in model.state}
        self._start = {name: array for name, array in inputs.items() if name in model.state}
        self._entries = model.manifest.get("state", [])
        self.rewind = self._cheapest_rewind()
        """Makes the next run take as long as the first. It need not give the same numbers."""
        self._restore()

    def run(self) -> dict[str, Array]:
        self.rewind()
        return self.model.run(self.inputs)

    def profile(self) -> list[KernelTime]:
        self.rewind()
        return self.model.profile(self.inputs)

    def results(self) -> dict[str, Array]:
        """The outputs, and the state under the names of the model's outputs."""
        self._restore()
        outputs, state = self.model.run(self.inputs), self.model.get_state()
        return outputs | {entry["output"]: state[entry["name"]] for entry in self._entries}

    def _restore(self) -> None:
        self.model.reset()
        self.model.set_state(self._start)

    def _cheapest_rewind(self) -> Callable[[], None]:
        if all(isinstance(extent, int) for tensor in self.model.state.values() for extent in tensor.shape):
            return lambda: None
        if len(self._start) == len(self._entries) and all(entry["axis"] is not None for entry in self._entries):
            length, *others = {self._start[entry["name"]].shape[entry["axis"]] for entry in self._entries}
            if length and not others:
                return partial(self.model.reset, length)
        return self._restore


def resident_call(model: Model, inputs: Mapping[str, Array]) -> Callable[[], object]:
    """One run of an OpenCL model, to its end, with no copy to or from the device."""
    replay = Replay(model, inputs)
    arrays = {name: model.to_device(array) for name, array in replay.inputs.items()}
    outputs = model.enqueue(arrays)

    def call() -> None:
        replay.rewind()
        model.enqueue(arrays, outputs)
        model.finish()

    return call


def hardware() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{found[1] if found else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
