"""The tile IR: what its verifier refuses, where programs are shown, and what the number of cores changes."""

from dataclasses import replace

import numpy as np
import pytest
from command_line import sketchfuse, written
from kernels import ONE_KERNEL, check, model, plan_of

from sketchfuse.codegen import cpu, opencl
from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.codegen.emission import tile_program
from sketchfuse.codegen.tile.verifier import verify
from sketchfuse.compiler import Context, compile
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.ir import index, ops
from sketchfuse.ir.errors import CompilerBug, UserError

HEAD = model("x: f32[48, 20]", "w = weight f32[20, 40] seeded; y = softmax(x @ w)")


def without(position):
    return lambda grid: replace(grid, body=tuple(np.delete(grid.body, position)))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (without(0), "is read before it is written"),
        (without(-1), "nothing stores 'y'"),
        (lambda grid: replace(grid, counters=()), "uses a variable that nothing binds"),
    ],
)
def test_the_verifier_refuses(damage, problem):
    plan = plan_of(HEAD, fusion=ONE_KERNEL, schedules=lambda _: cpu.Pipeline((12, 40), 0, (4,), (16,)))
    (step,) = plan.steps
    (grid,) = tile_program(plan, step)
    with pytest.raises(CompilerBug, match=problem):
        verify((damage(grid),), step.sketch, step.packed)


def test_explain_and_the_dumps_show_each_program(tmp_path):
    source = written(tmp_path / "m.sf", HEAD)
    (kernel,) = sketchfuse("explain", source, "--fusion", "most", "--json").json["sketches"]
    printed = sketchfuse("explain", source, "--fusion", "most", "--tiles", "--dump-ir", tmp_path / "ir").out
    assert kernel["tile_program"].startswith("grid") and "over depth < 20" in kernel["tile_program"]
    assert kernel["tile_program"] in printed
    assert kernel["tile_program"] in (tmp_path / "ir" / "tiles.txt").read_text("utf-8")


def test_a_workload_shows_its_program():
    context = Context(cores=4)
    sketch = context.sketch()
    sketch.output("y", sketch.add(ops.Sigmoid(), context.tensor("x", "f32", (5, 7))))
    with sketch.configure() as workload:
        assert "= sigmoid(x)" in workload.tile_program() and "store " in workload.tile_program()


def points(plan):
    return [index.largest(grid.points) for step in plan.steps for grid in tile_program(plan, step)]


@pytest.mark.parametrize(
    "body",
    [
        "w = weight f32[256, 256, 3, 3] seeded; y = conv2d(x, w, pad=1)",
        "w = weight f32[512, 256, 1, 1] seeded; y = conv2d(x, w)",
        "y = reduce(exp(x), kind=sum, axes=[0, 1, 2, 3])",
    ],
)
@pytest.mark.parametrize(("cores", "fewest"), [(None, 16), (64, 48)])
def test_there_is_work_for_the_cores(body, cores, fewest):
    plan = plan_of(model("x: f32[1, 256, 56, 56]", body), replace(cpu_target("x86-64-v3"), cores=cores))
    assert points(plan)[0] >= fewest


@pytest.mark.parametrize("cores", [1, 3, 64])
def test_any_number_of_cores_gives_the_right_result(cores):
    body = """
        w = weight f32[37, 19, 3, 3] seeded; v = weight f32[70, 37, 1, 1] seeded
        c = pool2d(relu(conv2d(x, w, pad=1)), kind=max, size=2, stride=2)
        d = conv2d(c, v); y = d - mean(d, axes=[0, 1, 2, 3])
    """
    check(model("x: f32[1, 19, 45, 51]", body), replace(cpu_target(), cores=cores))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cores": 0}, "from 1 to 1024"), ({"cores": 2.5}, "whole number"), ({"cores": 4, "target": "opencl"}, "cpu")],
)
def test_bad_cores_are_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        compile(written(tmp_path / "m.sf", HEAD), tmp_path / "package", **options)


@pytest.mark.long
@pytest.mark.parametrize("splits", [2, 7, 64])
def test_rows_in_parts(target, splits):
    (device,) = Options(target=target).targets
    config = cpu.Rows(32, 8, splits) if target == "cpu" else opencl.Rows(4, 16, 2, splits)
    text = model("x: f32[3, N]", "y = softmax(x) * mean(x * x, axes=[1])", dimensions="dim N = 1..5000")
    check(text, device, [{"N": 1}, {"N": 63}, {"N": 4999}], fusion=ONE_KERNEL, schedules=lambda _: config)


def test_a_sum_over_many_chunks_does_not_drift(target):
    (device,) = Options(target=target).targets
    count = 400_000
    config = cpu.Pipeline((4, 8), 16, (4, 4), (16, 16))
    if target == "opencl":
        config = opencl.Pipeline((4, 8), 16, 16, (4, 2), (1, 1), (4, 4))
    text = model(f"q: f32[4, 4], k: f32[4, {count}], v: f32[{count}, 8]", "y = softmax(q @ k) @ v")
    # With equal scores, every chunk adds the same number, so plain rounding errors all have one sign.
    inputs = {"q": np.zeros((4, 4), np.float32), "v": np.full((count, 8), 0.1, np.float32)}
    tenths = model(f"q: f32[4, 4], k: f32[4, {count}], v: f32[{count}, 8]", "y = slice(v, axis=0, start=0, count=4)")
    check(
        text,
        device,
        inputs=inputs,
        tolerance=1e-6,
        reference=parse_sf(tenths),
        fusion=ONE_KERNEL,
        schedules=lambda _: config,
    )
