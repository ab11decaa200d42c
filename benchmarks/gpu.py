"""Times the packages from `benchmarks.gpu_prepare` on an NVIDIA GPU, beside PyTorch at the same precision.

The peer is torch.compile with freezing and cuDNN's own tuning, replayed as a CUDA graph. Inputs stay on the device, and
each run is timed on the host, from its start to its completion. Errors are relative, in the L2 norm: ours against ONNX
Runtime in float32, and the peer's against its own eager result in float32.
"""

import argparse
import json
import multiprocessing
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from sketchfuse.runtime import load
from sketchfuse.runtime.observing import difference, resident_call

PRECISIONS = ("f16", "tf32", "f32")
PEER = "torch"
ROUNDS = 5
RUNS_PER_ROUND = 20


def batch_of(samples, batch):
    return samples[np.arange(batch) % len(samples)]


def peer(name, inputs, precision, compressible):
    """A function that runs the model once and waits, and its error."""
    import torch

    from . import gpu_models

    def allow_tf32(is_allowed):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_allowed

    torch.set_grad_enabled(False)
    model = gpu_models.build(name, compressible)[0].cuda()
    tensors = [torch.from_numpy(array).cuda() for array in inputs.values()]
    allow_tf32(False)
    expected = model(*(tensor[: gpu_models.SAMPLES] for tensor in tensors)).cpu().numpy()
    allow_tf32(precision == "tf32")
    if name in gpu_models.MODELS and "attention_mask" not in inputs:
        gpu_models.attend_without_masks(model)
    if precision == "f16":
        model, tensors = model.half(), [tensor.half() if tensor.is_floating_point() else tensor for tensor in tensors]
    torch.backends.cudnn.benchmark = True
    import torch._inductor.config as settings

    settings.freezing = True
    # What was tuned while other processes used the GPU must not be remembered.
    settings.autotune_local_cache = False
    torch.compiler.reset()
    model, graph = torch.compile(model, dynamic=False), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            model(*tensors)
    with torch.cuda.graph(graph):
        output = model(*tensors)

    def run(_alive=(model, tensors)):
        graph.replay()
        torch.cuda.synchronize()

    run()
    return run, difference(output[: gpu_models.SAMPLES].float().cpu().numpy(), expected)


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


def measure(case, arguments):
    """`case` is the folder MODEL/BATCH/PRECISION."""
    folder, batch, precision = case.parents[1], int(case.parent.name), case.name
    inputs = {name: batch_of(samples, batch) for name, samples in np.load(folder / "inputs.npz").items()}
    expected = batch_of(np.load(folder / "expected.npy"), batch)
    with ExitStack() as stack:
        models = {path.name: stack.enter_context(load(path, device="gpu")) for path in sorted(case.iterdir())}
        runs = {label: resident_call(model, inputs) for label, model in models.items()}
        errors = {label: difference(model.run(inputs)["y"], expected) for label, model in models.items()}
        if arguments.peer:
            runs[PEER], errors[PEER] = peer(folder.name, inputs, precision, arguments.compressible)
        return {
            "model": folder.name,
            "batch": batch,
            "precision": precision,
            "device": next(iter(models.values())).device,
            "milliseconds": medians(runs),
            "errors": errors,
            "kernels": {label: _kernels(model, inputs) for label, model in models.items()},
        }


def _kernels(model, inputs):
    """Each one's schedule, and its measured and estimated microseconds."""
    profiles = [model.profile(inputs) for _ in range(3)]
    return [
        (runs[0].schedule, round(1e6 * min(run.seconds for run in runs), 1), round(1e6 * runs[0].estimated_seconds, 1))
        for runs in zip(*profiles, strict=True)
    ]


def _results(cases, arguments):
    """Each case is tuned and timed with the GPU to itself. A first pass, side by side, only fills compilers' caches."""
    context = multiprocessing.get_context("spawn")
    if arguments.jobs > 1:
        with ProcessPoolExecutor(arguments.jobs, context) as pool:
            wait([pool.submit(measure, case, arguments) for case in cases])
        print("The caches are filled.", flush=True)
    with ProcessPoolExecutor(1, context) as pool:
        for case in cases:
            if (future := pool.submit(measure, case, arguments)).exception():
                print(f"{case} failed: {future.exception()!r:.2000}", flush=True)
            else:
                yield future.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="time only the packages")
    parser.add_argument("--compressible", action="store_true", help="give the peer such weights too")
    parser.add_argument("--jobs", type=int, default=1, help="processes that first fill the caches")
    parser.add_argument("--json", type=Path, help="also write the figures here, with each kernel's microseconds")
    arguments = parser.parse_args()
    cases = sorted({manifest.parents[1] for manifest in arguments.folder.glob("*/*/*/*/manifest.json")})
    results, ratios = [], defaultdict(list)
    for result in _results(cases, arguments):
        results.append(result)
        times, errors = result["milliseconds"], result["errors"]
        figures = "; ".join(f"{label} {times[label]:.3f} ms, error {errors[label]:.1e}" for label in times)
        print("{model}, batch {batch}, {precision}:".format(**result), figures, flush=True)
        for label in times.keys() - {PEER} if arguments.peer else ():
            ratios[label, result["precision"], result["batch"]].append(times[PEER] / times[label])
        if arguments.json:
            arguments.json.write_text(json.dumps(results))
    for (label, precision, batch), each in sorted(ratios.items()):
        print(f"{label}, {precision}, batch {batch}: speed ratio {geometric_mean(each):.2f} over {len(each)} models")
    print("On", ", ".join({result["device"] for result in results}))
    if len(results) < len(cases):
        raise SystemExit(f"{len(cases) - len(results)} of {len(cases)} cases failed")


if __name__ == "__main__":
    main()
