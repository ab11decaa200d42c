"""Judges fusion on blocks from the literature: kernel counts, agreement, and speed.

Each command takes the names of blocks, and by default runs them all.
"""

import statistics
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import click
import onnx

from sketchfuse.compiler import compile
from sketchfuse.compiler.driver.api import make_plan, read_graphs
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.workbench.timing import time_alternately, versions
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import hardware

from . import engines, fusion
from .block_models import BLOCKS, inputs_of, model_of

POLICIES = ("cost", "most", "none")
ENGINES = ("onnxruntime", "openvino")
TOLERANCE = 1e-4

names_argument = click.argument("names", nargs=-1, type=click.Choice(list(BLOCKS)), metavar="[BLOCK]...")
target_option = click.option("--target", default="cpu", type=click.Choice(["cpu", "opencl"]), show_default=True)


def written(names):
    """Each block's name, its file and its inputs."""
    for name in names or BLOCKS:
        with tempfile.TemporaryDirectory() as folder:
            model, path = model_of(name), Path(folder, f"{name}.onnx")
            onnx.save(model, path)
            yield name, path, inputs_of(model)


@contextmanager
def loaded(path, policy, target="cpu", **placement):
    with load(compile(path, path.with_name(policy), fusion=policy, target=target), **placement) as model:
        yield model


def _say_header(*columns):
    click.echo(f"| block | {' | '.join(columns)} |\n|:--{'|--:' * len(columns)}|")


def _say_row(name, cells):
    click.echo(f"| {name} | {' | '.join(cells)} |")


@click.group(help=__doc__)
def main():
    pass


@main.command()
@names_argument
@target_option
def kernels(names, target):
    """Count the kernels under each policy. This only plans, and builds nothing."""
    _say_header(*POLICIES)
    rows = []
    for name, path, _ in written(names):
        choices = [Options(fusion=policy, target=target) for policy in POLICIES]
        (graph,) = read_graphs(path, choices[0])
        rows.append([len(make_plan(graph, options.targets[0], options).steps) for options in choices])
        _say_row(name, map(str, rows[-1]))
    _say_row("all", (str(sum(column)) for column in zip(*rows, strict=True)))


@main.command()
@names_argument
@target_option
@click.option("--fusion", "policies", multiple=True, default=POLICIES[:2], type=click.Choice(POLICIES))
def agree(names, target, policies):
    """Give the relative L2 error against ONNX Runtime with its optimiser off."""
    _say_header(*policies)
    wrong = []
    for name, path, inputs in written(names):
        expected, errors = engines.reference(path, inputs), []
        for policy in policies:
            with loaded(path, policy, target) as model:
                errors.append(engines.relative_error(model.run(inputs), expected))
        _say_row(name, (f"{error:.0e}" for error in errors))
        wrong += [name] if max(errors) > TOLERANCE else []
    if wrong:
        raise click.ClickException(f"the error is above {TOLERANCE:g} for {', '.join(wrong)}")


@main.command()
@names_argument
@click.option("--threads", default=2, type=click.IntRange(1), show_default=True)
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option("--torch/--no-torch", "with_torch", default=True, help="torch.compile needs a C++ compiler, and minutes.")
def speed(names, threads, rounds, with_torch):
    """Give each rival's time over ours by default. `engine` is the faster of ONNX Runtime and OpenVINO."""
    columns = ("engine", *ENGINES, *(["torch"] if with_torch else []), *POLICIES[1:])
    found = ", ".join(map(" ".join, versions([*ENGINES, "torch"]).items()))
    click.echo(f"{hardware()}; {threads} threads; {found}\n")
    _say_header("ours, ms", *columns)
    rows = []
    for name, path, inputs in written(names):
        seconds = _measure(path, inputs, threads, rounds, with_torch)
        seconds["engine"] = min(seconds[engine] for engine in ENGINES)
        rows.append([seconds[column] / seconds["cost"] for column in columns])
        _say_row(name, (f"{figure:.2f}" for figure in (seconds["cost"] * 1e3, *rows[-1])))
    for label, summary in (("geomean", statistics.geometric_mean), ("least", min)):
        _say_row(label, ("", *(f"{summary(column):.2f}" for column in zip(*rows, strict=True))))


@main.command()
@names_argument
@target_option
@click.option("--threads", default=2, type=click.IntRange(1), show_default=True, help="On a CPU.")
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option("--csv", "csv_path", type=click.Path(path_type=Path), help="Write every figure here too.")
def ablate(names, target, threads, rounds, csv_path):
    """Measure what each policy and each mechanism gains."""
    models = ((name, path, {}) for name, path, _ in written(names))
    fusion.report(models, fusion.POLICIES | fusion.KINDS, target, threads, rounds, csv_path)


def _measure(path, inputs, threads, rounds, with_torch):
    peers = {
        "onnxruntime": engines.onnx_runtime(path, inputs, threads),
        "openvino": engines.open_vino(path, inputs, threads, "f32"),
    }
    if with_torch:
        from .torch_peer import torch_compile

        peers["torch"] = torch_compile(path, inputs, threads)
    with ExitStack() as stack:
        models = {policy: stack.enter_context(loaded(path, policy, threads=threads)) for policy in POLICIES}
        # A policy that gives the default's package is timed with it: any difference would be noise.
        twins = [policy for policy in POLICIES[1:] if models[policy].manifest == models["cost"].manifest]
        calls = {policy: partial(model.run, inputs) for policy, model in models.items() if policy not in twins}
        calls |= {name: peer.run for name, peer in peers.items()}
        expected = engines.reference(path, inputs)
        for name, run in calls.items():
            if (error := engines.relative_error(run(), expected)) > TOLERANCE:
                click.echo(f"warning: on {path.stem}, {name} has an error of {error:.0e}", err=True)
        seconds = {name: timing.median for name, timing in time_alternately(calls, rounds).items()}
    return seconds | dict.fromkeys(twins, seconds["cost"])


if __name__ == "__main__":
    main()
