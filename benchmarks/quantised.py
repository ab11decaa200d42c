"""Times quantised models beside ONNX Runtime and OpenVINO on the same files, and beside our float package.

The speed ratio is the faster peer's median over ours. OpenVINO cannot read the QOperator files. An error is relative
L2 against the float model, as a mean over several inputs, since one flipped rounding moves it by some per cent.
"""

import contextlib
import json
import os
import statistics
import tempfile
from pathlib import Path

import click

from sketchfuse.compiler import compile
from sketchfuse.compiler.workbench.timing import time_alternately, versions
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import hardware

from . import engines
from .quantised_models import EXTRA, MODELS, pair

PEERS = ("onnxruntime", "openvino")
AVX2 = "x86-64-v3"
"""OpenVINO can be held to this level. ONNX Runtime cannot, and then does not count as a peer."""
COLUMNS = ("ours, ms", "ONNX Runtime", "OpenVINO", "speed ratio", "ours in float", "error", "ONNX Runtime's", "weights")


def measure(name, threads, rounds, samples, arch):
    models = pair(name)
    case, inputs = models.quantised, dict(models.quantised.inputs)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        calls = {}
        for key, source in (("ours", case), ("float", models.original)):
            package = compile(source.path, Path(folder, key), shapes=case.shapes, arch=arch)
            model = stack.enter_context(load(package, threads=threads))
            calls[key] = lambda model=model: model.run(inputs)
        calls["onnxruntime"] = engines.onnx_runtime(case.path, inputs, threads).run
        if not name.endswith("_qop"):
            calls["openvino"] = engines.open_vino(case.path, inputs, threads, "f32").run
        seconds = {key: timing.median for key, timing in time_alternately(calls, rounds).items()}
        errors = {key: [] for key in calls if key != "float"}
        for seed in range(samples):
            inputs.update(models.sample(seed))
            # The first output is the model's result. Whisper's others are its attention maps.
            (first, expected), *_ = engines.reference(models.original.path, inputs).items()
            for key, found in errors.items():
                found.append(engines.relative_error(calls[key](), {first: expected}))
        weights = Path(folder, "ours/model.weights").stat().st_size / case.path.stat().st_size
    peers = ["openvino"] if arch == AVX2 else [peer for peer in PEERS if peer in seconds]
    return {
        "model": name,
        "seconds": seconds,
        "speed_ratio": min(seconds[peer] for peer in peers) / seconds["ours"],
        "errors": {key: statistics.mean(found) for key, found in errors.items()},
        "weights_over_model": weights,
    }


def _runs_on_avx2(name):
    return name.endswith(("_int8", "_qdq"))


def _print_row(first, cells):
    click.echo(f"| {first:<18} | " + " | ".join(f"{cell:>14}" for cell in cells) + " |")


def _cells(result):
    def milliseconds(key):
        return f"{result['seconds'][key] * 1e3:.2f}" if key in result["seconds"] else ""

    yield from map(milliseconds, ("ours", *PEERS))
    yield from (f"{result['speed_ratio']:.2f}", milliseconds("float"))
    yield from (f"{result['errors'][key]:.4f}" for key in ("ours", "onnxruntime"))
    yield f"{result['weights_over_model']:.2f}"


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice([*MODELS, *EXTRA]))
@click.option("--threads", default=2, type=click.IntRange(1), show_default=True)
@click.option("--arch", default="native", show_default=True, help="x86-64-v3 also holds OpenVINO to AVX2.")
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True, help="Each has at least 5 calls.")
@click.option("--samples", default=8, type=click.IntRange(1), show_default=True, help="Inputs for the errors.")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Write every figure here too.")
def main(models, json_path, **settings):
    if settings["arch"] == AVX2:
        if unfit := [name for name in models if not _runs_on_avx2(name)]:
            raise click.UsageError(f"held to AVX2, OpenVINO cannot run {', '.join(unfit)}")
        models = models or list(filter(_runs_on_avx2, MODELS))
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    report = {"hardware": hardware(), "versions": versions(PEERS), **settings, "models": []}
    click.echo(f"{report['hardware']}; " + ", ".join(f"{name} {number}" for name, number in report["versions"].items()))
    click.echo(f"{settings['threads']} threads, {settings['arch']}\n")
    _print_row("model", COLUMNS)
    _print_row(":" + "-" * 17, ["-" * 13 + ":"] * len(COLUMNS))
    for name in models or MODELS:
        report["models"].append(result := measure(name, **settings))
        _print_row(name, _cells(result))
    report["speed_ratio"] = statistics.geometric_mean(result["speed_ratio"] for result in report["models"])
    click.echo(f"\nSpeed ratio, geomean: {report['speed_ratio']:.2f}")
    if json_path:
        json_path.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
