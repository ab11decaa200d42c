"""Times packages of synthetic layers from `benchmarks.gpu_fit`, on a machine that has a GPU but no TVM.

Each package computes one layer several times, with a different config each time. The results must agree.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from sketchfuse.runtime import load
from sketchfuse.runtime.observing import difference

RUNS = 4
TOLERANCE = 3e-3
CHECKED = 1 << 16
"""Elements of each output, spread over all of it."""


def _build_ahead(package):
    """Fills the disk cache of OpenCL programs."""
    load(package, device="gpu").close()


def measure(package):
    """Microseconds by config."""
    numbers = np.random.default_rng(0).standard_normal(100003, np.float32)
    with load(package, device="gpu") as model:
        inputs = {name: np.resize(numbers.astype(own.dtype), own.example_shape) for name, own in model.inputs.items()}
        first, *others = (output.reshape(-1)[:: output.size // CHECKED | 1] for output in model.run(inputs).values())
        profiles = [model.profile(inputs) for _ in range(RUNS)]
    if not all(difference(output, first) < TOLERANCE for output in others):
        raise ArithmeticError(f"configs disagree: {[difference(output, first) for output in others]}")
    # The first kernel of a run finds the caches cold, so its config comes again.
    return {runs[0].schedule: 1e6 * min(run.seconds for run in runs) for runs in list(zip(*profiles, strict=True))[1:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("times", type=Path, help="the JSON file to write")
    arguments = parser.parse_args()
    packages, times = sorted(manifest.parent for manifest in arguments.folder.glob("*/manifest.json")), {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        builds = [pool.submit(_build_ahead, package) for package in packages]
    for package, build in zip(packages, builds, strict=True):
        try:
            build.result()
            times[package.name] = measure(package)
        except Exception as error:  # One fault should not waste the rest of the GPU's time.
            print(f"{package.name} failed: {error!r:.600}", flush=True)
        arguments.times.write_text(json.dumps(times))
    print(f"timed {len(times)} of {len(packages)} layers")


if __name__ == "__main__":
    main()
