"""Times sketchfuse beside ONNX Runtime and OpenVINO.

The speed ratio is the faster peer's median over ours: on the same threads, in alternating rounds, timed around
the Python call. The error is relative L2, against ONNX Runtime with its optimiser off.
"""

import dataclasses
import json
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from sketchfuse.compiler import compile
from sketchfuse.compiler.workbench.timing import time_alternately, versions
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import hardware

from . import engines, suite

OURS = "sketchfuse"
PEERS = ("onnxruntime", "openvino")
COLUMNS = ("model", "ours, ms", "ONNX Runtime", "OpenVINO", "speed ratio", "error", "kernels", "OpenVINO's")
FLOAT32_TOLERANCE = 1e-4
BREAKDOWN = {
    "no fusion": {"fusion": "none"},
    "no Winograd": {"disable": "winograd"},
    "neither": {"fusion": "none", "disable": "winograd"},
}


def measure(case, peers, threads, rounds, breakdown, **options):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as models:

        def ours(name, **changes):
            package = compile(case.path, Path(folder, name), shapes=case.shapes, **options, **changes)
            model = models.enter_context(load(package, threads=threads))
            (variant,) = model.manifest["variants"]
            return engines.Engine(lambda: model.run(case.inputs), len(variant["kernels"]))

        entrants = {OURS: ours(OURS)}
        if breakdown:
            entrants |= {name: ours(name, **changes) for name, changes in BREAKDOWN.items()}
        if "onnxruntime" in peers:
            entrants["onnxruntime"] = engines.onnx_runtime(case.path, case.inputs, threads)
        if "openvino" in peers:
            entrants["openvino"] = engines.open_vino(case.path, case.inputs, threads, options["precision"])
        expected = engines.reference(case.path, case.inputs)
        errors = {name: engines.relative_error(engine.run(), expected) for name, engine in entrants.items()}
        timings = time_alternately({name: engine.run for name, engine in entrants.items()}, rounds)
    fastest_peer = min(timings[peer].median for peer in peers)
    return {
        "model": case.name,
        "speed_ratio": fastest_peer / timings[OURS].median,
        "breakdown": {name: fastest_peer / timings[name].median for name in BREAKDOWN if breakdown},
        "seconds": {name: dataclasses.asdict(timing) for name, timing in timings.items()},
        "errors": errors,
        "kernels": {name: engine.kernels for name, engine in entrants.items() if engine.kernels},
    }


def _print_row(cells):
    first, *rest = cells
    click.echo(f"| {first:<14} | " + " | ".join(f"{cell:>12}" for cell in rest) + " |")


def _cells(result):
    seconds = result["seconds"]
    return (
        result["model"],
        *(f"{seconds[name]['median'] * 1e3:.2f}" if name in seconds else "" for name in (OURS, *PEERS)),
        f"{result['speed_ratio']:.2f}",
        f"{result['errors'][OURS]:.1e}",
        result["kernels"][OURS],
        result["kernels"].get("openvino", ""),
        *(f"{ratio:.2f}" for ratio in result["breakdown"].values()),
    )


@click.command(help=__doc__)
@suite.models_argument
@suite.batch_option
@click.option("--threads", default=2, type=click.IntRange(1), show_default=True)
@click.option("--arch", default="native", show_default=True, help="x86-64-v3 also holds OpenVINO to AVX2.")
@click.option("--precision", default="f32", type=click.Choice(["f32", "bf16"]), help="Ours and OpenVINO's.")
@click.option("--peer", "peers", multiple=True, default=PEERS, type=click.Choice(PEERS), show_default=True)
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True, help="Each has at least 5 calls.")
@click.option("--breakdown", is_flag=True, help="Also give the speed ratio without fusion, Winograd, or either.")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Write every figure here too.")
def main(models, batch, json_path, **settings):
    if settings["arch"] == "x86-64-v3":
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    cases = [suite.case(name, batch) for name in suite.names_of(models)]
    report = {"hardware": hardware(), "versions": versions(PEERS), "batch": batch, **settings, "models": []}
    click.echo(f"{report['hardware']}; " + ", ".join(f"{name} {each}" for name, each in report["versions"].items()))
    click.echo(f"batch {batch}, {settings['threads']} threads, {settings['precision']}, {settings['arch']}\n")
    columns = (*COLUMNS, *BREAKDOWN) if settings["breakdown"] else COLUMNS
    _print_row(columns)
    _print_row([":" + "-" * 13, *["-" * 11 + ":"] * (len(columns) - 1)])
    results = report["models"]
    for case in cases:
        results.append(measure(case, **settings))
        _print_row(_cells(results[-1]))

    report["speed_ratio"] = statistics.geometric_mean(result["speed_ratio"] for result in results)
    click.echo(f"\nSpeed ratio, geomean: {report['speed_ratio']:.2f}")
    for name in results[0]["breakdown"]:
        click.echo(f"With {name}: {statistics.geometric_mean(result['breakdown'][name] for result in results):.2f}")
    if "openvino" in settings["peers"]:
        shares = (result["kernels"][OURS] / result["kernels"]["openvino"] for result in results)
        report["kernel_ratio"] = statistics.geometric_mean(shares)
        click.echo(f"Our kernels over OpenVINO's, geomean: {report['kernel_ratio']:.2f}")
    if json_path:
        json_path.write_text(json.dumps(report, indent=2) + "\n")
    wrong = [result["model"] for result in results if not result["errors"][OURS] <= FLOAT32_TOLERANCE]
    if wrong and settings["precision"] == "f32":
        raise click.ClickException(f"the error is above {FLOAT32_TOLERANCE:g} for {', '.join(wrong)}")


if __name__ == "__main__":
    main()
