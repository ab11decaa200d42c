"""Fits the prices of kernels on tensor cores to synthetic layers, whose sizes are drawn at random.

python -m benchmarks.gpu_fit prepare layers
python -m benchmarks.gpu_layers layers times.json      # on the GPU
python -m benchmarks.gpu_fit fit times.json            # prints the fields of mma_timing.Costs; needs SciPy
"""

import ast
import json
import math
import random
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import click
import numpy as np

from sketchfuse.codegen.build import build_variant
from sketchfuse.codegen.opencl import Fragments, Mma, mma
from sketchfuse.codegen.opencl.limits import profile
from sketchfuse.codegen.opencl.mma_tiles import best_configs
from sketchfuse.codegen.opencl.mma_timing import COSTS, Costs
from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import Program
from sketchfuse.codegen.target.device import HOPPER
from sketchfuse.compiler.frontends.bindings import Bindings
from sketchfuse.compiler.frontends.sf import read_sf
from sketchfuse.compiler.fusion.policies import Policy
from sketchfuse.compiler.planning import Settings, plan_graph
from sketchfuse.ir import DType

KINDS = ("matmul", "convolution", "expanding", "matmul", "convolution", "attention", "matmul", "two matmuls")
BEST, OTHERS = 2, 4
"""How many of the configs that look best are timed, and how many drawn from those within `REACH` of that."""
REACH = 1.6
HELD_OUT = 5
"""One layer in this many is only reported on."""


def _merge_copies(grouping):
    copies = defaultdict(list)
    for group in grouping.groups:
        copies[group.nodes[0].origins[0].split(".")[0]].append(group)
    for groups in copies.values():
        if len(groups) > 1:
            grouping.merge(grouping.propose(*groups))


@dataclass(frozen=True)
class Layer:
    number: int

    @cached_property
    def description(self):
        """Its element type, the shapes of its inputs and of its weights, and its formula."""
        draw, kind = random.Random(self.number), KINDS[self.number % len(KINDS)]

        def size(low, high, unit=1):
            return max(round(math.exp(draw.uniform(math.log(low), math.log(high))) / unit), 1) * unit

        dtype, is_brief = draw.choice(("f16", "f16", "f32")), draw.random() < 0.5
        work = size(2e7, 5e8) if is_brief else size(1.5e9, 2e10)
        depth, columns = size(48, 2500, 32), size(48, 2500, 32)
        rows = min(max(work // (depth * columns), 1), 12_000_000 // max(depth, columns))
        if kind == "matmul":
            inputs, weights = {"x": (rows, depth), "r": (rows, columns)}, {"w": (depth, columns), "b": (columns,)}
            return dtype, inputs, weights, "matmul(x, w) + b + r"
        if kind == "expanding":
            return dtype, {"x": (rows, depth)}, {"w": (depth, columns), "b": (columns,)}, "gelu(matmul(x, w) + b)"
        if kind == "convolution":
            channels, columns = size(32, 600, 32), size(32, 600, 32)
            pixels = min(max(work // (9 * channels * columns), 25), 12_000_000 // max(channels, columns))
            side = min(size(6, 70), math.isqrt(pixels))
            inputs = {"x": (pixels // side**2, side, side, channels)}
            return (
                dtype,
                inputs,
                {"w": (columns, 3, 3, channels), "b": (columns,)},
                "relu(conv2d(x, w, b, pad=1, layout=NHWC))",
            )
        if kind == "attention":
            length, features = size(70, 400 if is_brief else 1200), draw.choice((32, 64, 64, 96))
            shape = (min(max(work // (4 * length**2 * features), 2), 600), length, features)
            formula = "matmul(softmax(matmul(q, transpose(k, order=[0, 2, 1])) * 0.125), v)"
            return dtype, dict.fromkeys("qkv", shape), {}, formula
        width = size(48, 200, 16)
        rows = min(work // (8 * width**2), 12_000_000 // width)
        weights = {"w": (width, 4 * width), "u": (4 * width, width), "b": (4 * width,)}
        return dtype, {"x": (rows, width)}, weights, "matmul(gelu(matmul(x, w) + b), u) + x"

    def plan(self, configs):
        dtype, inputs, weights, formula = self.description
        outputs = [f"y{number}" for number in range(len(configs))]
        ports = ", ".join(f"{name}: {dtype}{list(shape)}" for name, shape in inputs.items())
        lines = [f"{name} = weight {dtype}{list(shape)}" for name, shape in weights.items()]
        lines += [f"{output} = {formula}" for output in outputs]
        numbers = (np.random.default_rng(0).standard_normal(4099) / 32).astype(DType(dtype).numpy)
        with tempfile.TemporaryDirectory() as folder:
            source, archive = Path(folder, "layer.sf"), Path(folder, "weights.npz")
            source.write_text("\n".join([f"model layer({ports}) -> ({', '.join(outputs)}) {{", *lines, "}"]))
            np.savez(archive, **{name: np.resize(numbers, shape) for name, shape in weights.items()})
            graph = read_sf(source, Bindings({}, {}), archive if weights else None)
        settings = Settings(
            Policy("copies", _merge_copies),
            frozenset(["share-repeats"]),
            DType(dtype),
            pack_at_load=True,
            schedules=lambda job: configs[int(job.sketch.roots[0].origins[0].split(".")[0][1:])],
        )
        return plan_graph(graph, replace(HOPPER, allows_tf32=dtype == "f32"), settings)

    @cached_property
    def job(self):
        (step,) = self.plan([None]).steps
        return step.job

    @cached_property
    def configs(self):
        """All that the template would weigh, the cheapest first."""
        job = self.job
        if Mma.suits(job):
            return [Mma.of(*config) for config in best_configs(profile(job), mma.problem_of(job))]
        usual = (config for config in Fragments.usual_configs(job) if config.supports(job))
        return sorted(usual, key=lambda config: config.estimate(job))


@dataclass(frozen=True)
class Timed:
    layer: Layer
    configs: tuple
    microseconds: np.ndarray

    def errors(self, costs):
        """The logarithm of each config's estimate over its time."""
        estimates = np.array([1e6 * config.seconds(self.layer.job, costs) for config in self.configs])
        return np.log(estimates / self.microseconds)

    def loss(self, costs):
        """The time of the config that these costs choose, over the best time."""
        chosen = np.argmin(np.log(self.microseconds) + self.errors(costs))
        return self.microseconds[chosen] / self.microseconds.min()


def _parsed(config):
    call = ast.parse(config, mode="eval").body
    template = {template.name: template for template in (Mma, Fragments)}[call.func.id]
    return template(**{setting.arg: ast.literal_eval(setting.value) for setting in call.keywords})


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--first", default=0, show_default=True, help="The number of the first layer.")
@click.option("--layers", default=64, show_default=True)
def prepare(folder, first, layers):
    """Compiles a package for each layer."""
    for layer in map(Layer, range(first, first + layers)):
        configs, job = layer.configs, layer.job
        if not configs:
            continue
        near = [config for config in configs[BEST:] if config.estimate(job) < REACH * configs[0].estimate(job)]
        # Half come from near the top, where choices are made.
        draw = random.Random(layer.number)
        drawn = [*draw.sample(near[:20], min(len(near), OTHERS // 2)), *draw.sample(near, min(len(near), OTHERS // 2))]
        chosen = list(dict.fromkeys((*configs[:BEST], *drawn)))
        variant = build_variant(layer.plan([chosen[-1], *chosen]), "layer")
        write_package(Program("layer", {}, (variant,)), folder / str(layer.number))


@main.command()
@click.argument("times", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def fit(times):
    """Prints the costs that best explain the times, and how well they choose on layers that they were not fitted to."""
    from scipy.optimize import least_squares

    layers = [
        Timed(Layer(int(number)), tuple(map(_parsed, measured)), np.array(list(measured.values())))
        for path in times
        for number, measured in json.loads(path.read_text()).items()
        if measured
    ]
    fitted_to = [timed for timed in layers if timed.layer.number % HELD_OUT]
    held_out = [timed for timed in layers if not timed.layer.number % HELD_OUT]

    def costs_at(logarithms):
        return Costs(*(np.array(COSTS) * np.exp(logarithms)).tolist())

    def residuals(logarithms):
        """What matters most is the order of one layer's configs. Costs stay put unless the times say otherwise."""
        costs = costs_at(logarithms)
        found = [timed.errors(costs) for timed in fitted_to]
        return np.concatenate([*(own - 0.5 * own.mean() for own in found), 0.06 * logarithms])

    fitted = costs_at(least_squares(residuals, np.zeros(len(COSTS)), loss="soft_l1", f_scale=0.1, max_nfev=25).x)
    for name, value in fitted._asdict().items():
        click.echo(f"{name} = {value:.3g}")
    for title, part in (("fitted", fitted_to), ("held out", held_out)):
        for label, costs in (("present", COSTS), ("new", fitted)):
            losses = [timed.loss(costs) for timed in part]
            spread = np.abs(np.concatenate([timed.errors(costs) for timed in part])).mean()
            click.echo(
                f"{len(part)} layers {title}, {label} costs: estimates are off by {spread:.0%}, "
                f"and the config chosen takes {np.exp(np.log(losses).mean()):.3f} of the best time"
            )


if __name__ == "__main__":
    main()
