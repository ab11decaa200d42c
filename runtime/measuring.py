"""Checks and times trial packages against an untuned one. `python -m sketchfuse.runtime.measuring DIR` does so
for the trials that `sketchfuse tune --export` wrote, on a machine that has no compiler.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .errors import PackageError
from .model import Array, Model, load
from .observing import Replay, difference, hardware, resident_call

FORMAT = 1
TRIALS, RESULTS = "trials.json", "results.json"

_TURN_SECONDS = 0.02
_PATIENCE_SECONDS = 5.0
"""A trial counts as hanging after this, plus `_PATIENCE_FACTOR` times what the untuned package takes."""
_PATIENCE_FACTOR = 30
_DRIVER_SECONDS = 120.0
"""More patience while an OpenCL driver may be building programs."""
_PACKAGE_FAULT = 2


class Request(NamedTuple):
    """Paths are relative to the folder of trials."""

    untuned: str
    trial: str
    inputs: str
    """A `.npz` file of each input's bytes, in the model's order, since NumPy cannot save every element type."""
    shapes: list[list[int]]
    tolerance: float
    rounds: int


def write_inputs(path: Path, inputs: list[Array]) -> None:
    np.savez(path, *(np.frombuffer(array.tobytes(), np.uint8) for array in inputs))


def measure(folder: Path, request: Request, threads: int | None, device: str | None) -> dict[str, Any]:
    """Runs a trial in a child process, which may crash or hang.

    The result has `machine`, and either `failure` or both `untuned` and `trial`. Each of those has, for every round,
    the seconds of a `whole` run and of each of the `kernels`. A fault of the untuned package raises `PackageError`.
    """
    program = f"from {__spec__.name} import _serve; _serve()"
    child = subprocess.run(
        [sys.executable, "-P", "-c", program],
        input=json.dumps([str(folder), request, threads, device]).encode(),
        capture_output=True,
        check=False,
        # The child runs this very runtime, however we found it. NumPy's idle threads would take cores from it.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
    )
    if child.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    result: dict[str, Any] = {}
    for line in child.stdout.split(b"\n")[:-1]:
        result |= json.loads(line)
    if child.returncode:
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if "machine" not in result:
            raise PackageError(f"cannot measure the untuned model: {said or ending(child.returncode)}")
        result["failure"] = said if child.returncode > 0 and said else ending(child.returncode)
    return result


def ending(status: int) -> str:
    """How a child process ended that set itself an alarm."""
    if status == -signal.SIGALRM:
        return "took too long"
    return f"crashed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"


def _serve() -> None:
    """The child. It answers in lines of JSON, and its own alarm ends it even if the parent is gone."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    folder, fields, threads, device = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # Drivers print.
        try:
            _compare(Path(folder), Request(*fields), threads, device, partial(_answer, answers))
        except (PackageError, OSError) as error:
            print(error, file=sys.stderr)
            sys.exit(_PACKAGE_FAULT)


def _answer(stream: Any, **facts: Any) -> None:
    print(json.dumps(facts), file=stream, flush=True)


def _compare(
    folder: Path, request: Request, threads: int | None, device: str | None, answer: Callable[..., None]
) -> None:
    start = time.perf_counter()
    untuned = load(folder / request.untuned, threads, device)
    with np.load(folder / request.inputs) as stored:
        inputs = {
            name: stored[f"arr_{number}"].view(tensor.dtype).reshape(request.shapes[number])
            for number, (name, tensor) in enumerate((untuned.inputs | untuned.state).items())
        }
    expected = Replay(untuned, inputs).results()
    if not any(np.isfinite(array).any() for array in expected.values()):
        raise PackageError("its outputs hold no finite number to check trials against; give `tune` real --input")
    patience = _PATIENCE_SECONDS + _PATIENCE_FACTOR * (time.perf_counter() - start)
    answer(machine=untuned.device or f"{hardware()}, {untuned.threads} in use")

    signal.setitimer(signal.ITIMER_REAL, patience + (_DRIVER_SECONDS if untuned.device else 0))
    # Trials would push the user's own programs out of the cache.
    trial = load(folder / request.trial, share=untuned, cache=False)
    check = partial(_check, trial, inputs, expected, request.tolerance)
    check()
    timers = {"untuned": _Timer(untuned, inputs), "trial": _Timer(trial, inputs)}
    for number in range(request.rounds):
        signal.setitimer(signal.ITIMER_REAL, patience)
        for timer in list(timers.values())[:: 1 if number % 2 else -1]:
            timer.take_turn()
    check()  # A kernel may be right only over fresh memory.
    answer(**{name: {"whole": timer.whole, "kernels": timer.kernels} for name, timer in timers.items()})


def _check(trial: Model, inputs: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float) -> None:
    for name, array in Replay(trial, inputs).results().items():
        if not (error := difference(array, expected[name])) <= tolerance:
            raise PackageError(f"wrong output: {name!r} has a relative error of {error:.2g}")


class _Timer:
    def __init__(self, model: Model, inputs: Mapping[str, Array]) -> None:
        self.whole: list[float] = []
        self.kernels: dict[str, list[float]] = {}
        replay = Replay(model, inputs)
        self._profile = replay.profile
        self._call = resident_call(model, inputs) if model.device else replay.run

    def take_turn(self) -> None:
        self._call()  # The other package has just had the caches.
        self.whole.append(float(np.median(_repeated(self._timed_call))))
        for samples in zip(*_repeated(self._profile), strict=True):
            seconds = float(np.median([sample.seconds for sample in samples]))
            self.kernels.setdefault(samples[0].name, []).append(seconds)

    def _timed_call(self) -> float:
        start = time.perf_counter()
        self._call()
        return time.perf_counter() - start


def _repeated(call: Callable[[], Any]) -> list[Any]:
    deadline = time.perf_counter() + _TURN_SECONDS
    results = [call()]
    while time.perf_counter() < deadline:
        results.append(call())
    return results


def read_trials(path: Path) -> list[dict[str, Any]]:
    """Of `trials.json`, or of `results.json`, which holds the same trials with a `result` each."""
    remedy = "`sketchfuse tune --export` writes trials, and `python -m sketchfuse.runtime.measuring` their results"
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise PackageError(f"{path} has format {document['format']!r}, but this sketchfuse reads format {FORMAT}")
        return [trial | {"request": Request(*trial["request"])} for trial in document["trials"]]
    except OSError as error:
        raise PackageError(f"cannot read {path}: {error.strerror}; {remedy}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise PackageError(f"{path} is damaged, or is not a list of trials; {remedy}") from None


def write_trials(path: Path, trials: list[dict[str, Any]]) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps({"format": FORMAT, "trials": trials}), encoding="utf-8")
    draft.replace(path)


def measure_folder(folder: Path, threads: int | None = None, device: str | None = None) -> None:
    """Measures each exported trial that has no result yet."""
    trials = read_trials(folder / TRIALS)
    done = read_trials(folder / RESULTS) if (folder / RESULTS).exists() else []
    if [trial | {"result": None} for trial in done] != [trial | {"result": None} for trial in trials[: len(done)]]:
        done = []  # They are left from an earlier export.
    for trial in trials[len(done) :]:
        result = measure(folder, trial["request"], threads, device)
        done.append(trial | {"result": result})
        write_trials(folder / RESULTS, done)
        print(f"Trial {len(done)} of {len(trials)}: {ascii(result.get('failure', 'measured'))[1:-1]}", file=sys.stderr)


def main() -> None:
    import argparse

    parser = argparse.ArgumentParser("python -m sketchfuse.runtime.measuring", description="Measure exported trials.")
    parser.add_argument("folder", type=Path, metavar="DIR", help="What `sketchfuse tune --export` wrote.")
    parser.add_argument("--threads", type=int, metavar="N", help="For a CPU. By default every core that is allowed.")
    parser.add_argument("--device", metavar="D", help="For OpenCL: gpu, cpu, a number, or part of a name.")
    given = parser.parse_args()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, no trial's status can be had.
    try:
        measure_folder(given.folder, given.threads, given.device)
    except (PackageError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted. The same command goes on from here.\n")
    print(f"Wrote {given.folder / RESULTS}; give it to `sketchfuse tune --import`.")


if __name__ == "__main__":
    main()
