"""Times the packages from `benchmarks.gpu_prepare` on an NVIDIA GPU, beside PyTorch.

PyTorch uses cuDNN with TF32 off, and is replayed as a CUDA graph: eager in either layout, and through torch.compile.
The fastest counts. Inputs stay on the device, and each run is timed on the host, from its start to its completion.
"""

import argparse
import json
import math
import multiprocessing
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from sketchfuse.runtime import load
from sketchfuse.runtime.observing import difference, resident_call

from .inputs import images

MODES = ("eager", "channels-last", "compiled")
ROUNDS = 5
RUNS_PER_ROUND = 20


def peer(name, batch, mode):
    """A function that runs the model once and waits. Its weights are random: they do not affect its time."""
    import torch

    from . import exported

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if mode == "channels-last" else torch.contiguous_format
    model = exported.untrained(name).eval().to("cuda", memory_format=layout)
    x = torch.from_numpy(images((batch, 3, 224, 224), seed=0)).to("cuda", memory_format=layout)
    model = torch.compile(model, dynamic=False) if mode == "compiled" else model
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                model(x)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            y = model(x)

    def run(_alive=(model, x, y)):
        graph.replay()
        torch.cuda.synchronize()

    return run


def _compile_ahead(name, batch):
    """Fills the disk cache of torch.compile."""
    peer(name, batch, "compiled")


def _build_ahead(package):
    """Fills the disk cache of OpenCL programs."""
    load(package, device="gpu").close()


def medians(runs):
    """In milliseconds, over rounds in which the engines alternate."""
    times = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            run()
            for _ in range(RUNS_PER_ROUND):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * float(np.median(each)) for name, each in times.items()}


def measure(name, batch, packages, modes):
    """`packages` holds the model's variations, which take turns with the peers."""
    image = images((batch, 3, 224, 224), seed=0)
    with ExitStack() as stack:
        models = {variation: stack.enter_context(load(path, device="gpu")) for variation, path in packages.items()}
        first = next(iter(packages))
        expected = np.load(packages[first].with_name(f"{name}_{batch}.npz"))["y"]
        ours = {variation: resident_call(model, {"x": image}) for variation, model in models.items()}
        times = medians(ours | {mode: peer(name, batch, mode) for mode in modes})
        fastest_peer = min((times[mode] for mode in modes), default=math.nan)
        return {
            "model": name,
            "batch": batch,
            "device": models[first].device,
            "milliseconds": times,
            "speed_ratios": {variation: fastest_peer / times[variation] for variation in models},
            "errors": {each: difference(model.run({"x": image})["y"], expected) for each, model in models.items()},
            "kernels": {variation: _kernel_microseconds(model, image) for variation, model in models.items()},
        }


def _kernel_microseconds(model, image):
    profiles = [model.profile({"x": image}) for _ in range(5)]
    return [
        (runs[0].schedule, round(1e6 * float(np.median([run.seconds for run in runs])), 1))
        for runs in zip(*profiles, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", nargs="*", choices=MODES, default=MODES)
    parser.add_argument("--json", type=Path, help="also write the figures here, with each kernel's microseconds")
    arguments = parser.parse_args()
    cases = defaultdict(dict)
    for manifest in sorted(arguments.folder.glob("*/manifest.json")):
        name, batch, variation = manifest.parent.name.rsplit("_", 2)
        cases[name, int(batch)][variation] = manifest.parent
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        ahead = [pool.submit(_compile_ahead, *case) for case in cases if "compiled" in arguments.peers]
        ahead += [pool.submit(_build_ahead, path) for packages in cases.values() for path in packages.values()]
        for each in ahead:
            each.result()
    results = []
    for case, packages in cases.items():
        results.append(result := measure(*case, packages, arguments.peers))
        print(f"{case[0]}, batch {case[1]}, on {result['device']}")
        for key, style in (("milliseconds", ".3f"), ("speed_ratios", ".2f"), ("errors", ".1e")):
            print(f"  {key}:", ", ".join(f"{name} {each:{style}}" for name, each in result[key].items()), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
