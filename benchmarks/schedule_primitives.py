"""Compares our direct convolution with the same tile reached through TVM's tensor expressions and schedule primitives.

Both run conv 3x3 + bias + ReLU on one thread, channels last, on packed weights. The primitives get a padded
copy of the input, channels padded to the panel, and loop partitioning for leftover rows.
"""

import os

import click
import numpy as np

from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.compiler import Context
from sketchfuse.compiler.workbench.timing import time_alternately
from sketchfuse.ir import ops
from sketchfuse.runtime.observing import hardware

SHAPES = ((56, 64, 64), (14, 256, 256), (7, 512, 512), (13, 37, 75), (27, 19, 21))
"""The side of the image, and the input and output channels."""
ROWS = 6


def with_primitives(x, weights, bias):
    import tvm
    from tvm import s_tir, te

    (_, side, _, channels), outputs, target = x.shape, len(bias), cpu_target()
    lanes = target.vector_bytes // 4
    width, panels = 2 * lanes, -(-outputs // (2 * lanes))
    packed = np.pad(weights, [(0, panels * width - outputs), (0, 0), (0, 0), (0, 0)])
    packed = np.ascontiguousarray(packed.reshape(panels, width, 3, 3, channels).transpose(0, 2, 3, 4, 1))
    source, kernel, shift = (te.placeholder(each.shape, "float32") for each in (x, packed, bias))

    def pad(i, j, c):
        inside = te.all(i >= 1, i <= side, j >= 1, j <= side)
        return te.if_then_else(inside, source[0, i - 1, j - 1, c], 0.0)

    padded = te.compute((side + 2, side + 2, channels), pad, "padded")
    p, q, k = (te.reduce_axis((0, extent)) for extent in (3, 3, channels))
    total = te.compute(
        (panels, side, side, width),
        lambda n, i, j, c: te.sum(padded[i + p, j + q, k] * kernel[n, p, q, k, c], [p, q, k]),
        "total",
    )
    result = te.compute(
        (side, side, outputs), lambda i, j, c: te.max(0.0, total[c // width, i, j, c % width] + shift[c]), "y"
    )
    schedule = s_tir.Schedule(te.create_prim_func([source, kernel, shift, result]))
    line, pixel, channel = schedule.get_loops(schedule.get_sblock("y"))
    (tile, row), (panel, column) = schedule.split(pixel, [None, ROWS]), schedule.split(channel, [None, width])
    schedule.reorder(panel, line, tile, row, column)
    schedule.vectorize(column)
    schedule.unroll(row)
    block = schedule.get_sblock("total")
    schedule.compute_at(block, tile, preserve_unit_loops=True)
    *_, row, column, down, across, depth = schedule.get_loops(block)
    schedule.reorder(down, across, depth, row, column)
    schedule.unroll(row)
    schedule.vectorize(column)
    schedule.vectorize(schedule.split(schedule.get_loops(schedule.get_sblock("padded"))[-1], [None, lanes])[1])
    for loop in (panel, tile):
        schedule.annotate(loop, "pragma_loop_partition_hint", 1)
    schedule.decompose_reduction(block, down)
    built = tvm.tirx.build(schedule.mod, {"kind": "llvm", "mcpu": target.llvm_cpu})
    arrays = [tvm.runtime.tensor(each) for each in (x, packed, bias, np.empty((side, side, outputs), np.float32))]

    def run():
        built(*arrays)
        return arrays[-1]

    return run


def ours(x, weights, bias):
    context = Context("cpu", threads=1, disable="winograd", no_cache=True)
    sketch = context.sketch()
    operands = context.tensor("x", "f32", x.shape), context.constant("w", weights), context.constant("b", bias)
    sketch.output("y", sketch.add(ops.Relu(), sketch.add(ops.Conv2d(pad=1, layout="NHWC"), *operands)))
    workload = sketch.configure()
    return lambda: workload.run({"x": x})["y"][0]


@click.command(help=__doc__)
def main():
    os.environ["TVM_NUM_THREADS"] = "1"
    generator = np.random.default_rng(0)
    click.echo(f"{hardware()}\n\n| image | channels | ours, us | primitives, us | ratio |\n|--:|--:|--:|--:|--:|")
    for side, channels, outputs in SHAPES:
        shapes = (1, side, side, channels), (outputs, 3, 3, channels), (outputs,)
        operands = [generator.standard_normal(shape, np.float32) for shape in shapes]
        runs = {"ours": ours(*operands), "primitives": with_primitives(*operands)}
        np.testing.assert_allclose(runs["ours"](), runs["primitives"]().numpy(), atol=1e-2)
        first, second = (timing.median * 1e6 for timing in time_alternately(runs, 3).values())
        click.echo(f"| {side}x{side} | {channels} to {outputs} | {first:.0f} | {second:.0f} | {second / first:.2f} |")


if __name__ == "__main__":
    main()
