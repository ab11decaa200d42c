"""Compiles large graphs of several forms, to show whether time and memory grow in step with their nodes."""

import itertools
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import click

from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import Program
from sketchfuse.compiler.cli.terminal import say_table
from sketchfuse.compiler.driver.building import build
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.planning import plan_graph

STAGES = ("Read", "Passes", "Fusion", "Plan", "Build", "Write")


def _chain(nodes, generator):
    for _ in range(nodes):
        yield f"y = {generator.choice(('tanh', 'sigmoid', 'abs', 'neg'))}(y)"


def _tangle(nodes, generator):
    """Each sum, difference or product also reads one of the last twenty."""
    yield "v0 = y"
    for n in range(1, nodes + 1):
        yield f"v{n} = v{n - 1} {generator.choice('+-*')} v{generator.randrange(max(n - 20, 0), n)}"
    yield f"y = v{nodes}"


def _fan(nodes, generator):
    """Every convolution reads the same tensor."""
    yield "e = exp(x)"
    for n in range(nodes // 2):
        yield f"w{n} = weight f32[16, 16, 1, 1] seeded; y = y + conv2d(e, w{n})"


def _network(nodes, generator):
    for n in range(nodes * 10 // 33):
        yield f"w{n} = weight f32[16, 16, 3, 3] seeded; b{n} = weight f32[16] seeded"
        yield f"a = relu(conv2d(y, w{n}, b{n}, pad=1))"
        yield "y = y + softmax(a, axis=1)" if generator.random() < 0.3 else "y = y + a"


FORMS = {"network": _network, "chain": _chain, "tangle": _tangle, "fan": _fan}


def measure(form, nodes, target="cpu"):
    """The numbers of nodes and kernels, and the seconds of each stage."""
    text = "\n".join(("model m(x: f32[1, 16, 14, 14]) -> (y) { y = x", *FORMS[form](nodes, random.Random(0)), "}"))
    options, clock = Options(target, no_cache=True), [time.perf_counter()]

    def tick():
        clock.append(time.perf_counter())

    def timed_choice(grouping):
        tick()
        options.settings.fusion.choose(grouping)
        tick()

    graph = parse_sf(text)
    tick()
    settings = replace(options.settings, fusion=replace(options.settings.fusion, choose=timed_choice))
    after_passes = []
    plan = plan_graph(graph, options.targets[0], settings, lambda *_: after_passes.append(time.perf_counter()))
    clock[2] = after_passes[-1]  # Pricing the unfused components is part of fusion.
    tick()
    variant = build(plan, options)
    tick()
    with tempfile.TemporaryDirectory() as folder:
        write_package(Program("model", {}, (variant,)), Path(folder, "package"))
    tick()
    seconds = [end - start for start, end in itertools.pairwise(clock)]
    return len(graph.nodes), len(variant.kernels), dict(zip(STAGES, seconds, strict=True))


def _row(form, size, target):
    measure("chain", 1, target)  # Loads TVM, and builds the C runtime if the cache lacks it.
    start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    nodes, kernels, seconds = measure(form, size, target)
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    times = (f"{each:.2f}" for each in (*seconds.values(), sum(seconds.values())))
    return form, nodes, kernels, *times, start >> 10, peak >> 10


@click.command(help=__doc__)
@click.argument("forms", nargs=-1, type=click.Choice(list(FORMS)))
@click.option("--nodes", "sizes", multiple=True, default=(1000, 10_000), show_default=True)
@click.option("--target", default="cpu", type=click.Choice(["cpu", "opencl"]))
def main(forms, sizes, target):
    rows = []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for form, size in itertools.product(forms or FORMS, sizes):
            click.echo(f"{form}, {size} nodes", err=True)
            rows.append(fresh.submit(_row, form, size, target).result())
    titles = ("Nodes", "Kernels", *STAGES, "Total s", "Start MiB", "Peak MiB")
    say_table(("Form", *(f">{title}" for title in titles)), rows)
    click.echo("Each row has its own process, and starts with TVM loaded. The peak is that of the largest process.")


if __name__ == "__main__":
    main()
