"""Every CPU template, on sizes that no tile divides, with the tiles of each instruction set."""

import re
from dataclasses import replace

import numpy as np
import pytest
from fuzzing import scaled
from hypothesis import given
from hypothesis import strategies as st
from kernels import ONE_KERNEL, check, model, packaged, plan_of, templates

from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.codegen.cpu.pipeline import Pipeline
from sketchfuse.codegen.cpu.product import Direct
from sketchfuse.codegen.cpu.winograd import Winograd
from sketchfuse.codegen.emission import kernel_source
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.ir.types import DType
from sketchfuse.runtime import load

# LLVM splits or widens vectors as it must, so the tiles of any instruction set can run on this CPU.
SHAPED_LIKE = {
    name: replace(cpu_target(), vector_bytes=cpu_target(name).vector_bytes, registers=cpu_target(name).registers)
    for name in ("x86-64-v3", "x86-64-v4", "aarch64")
}
targets = st.sampled_from(list(SHAPED_LIKE.values()))


def forcing(template, **changes):
    def choose(job):
        return replace(next(iter(template.candidates(job))), **changes) if template.suits(job) else None

    return choose


@st.composite
def windows(draw, rank, largest=4):
    def per_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    size, dilation = per_axis(1, largest), per_axis(1, 2)
    space = [
        (taps - 1) * gap + extra
        for taps, gap, extra in zip(size, dilation, per_axis(1, 40 // rank**2 + 3), strict=True)
    ]
    return space, size, f"stride={per_axis(1, 3)}, dilation={dilation}, before={per_axis(0, 2)}, after={per_axis(0, 2)}"


def channels_in(draw, shape):
    """Declares x in either layout, and makes `source` of it, with or without a prologue."""
    if draw(st.booleans()):
        order = [0, len(shape) - 1, *range(1, len(shape) - 1)]
        shape, source = [shape[0], *shape[2:], shape[1]], f"transpose(x, order={order})"
    else:
        source = "x"
    statement = f"source = {source} + 1" if draw(st.booleans()) else f"source = copy({source})"
    return f"x: f32[{', '.join(map(str, shape))}]", statement


@scaled(14)
@given(st.data(), targets, st.integers(1, 3))
def test_direct_convolution(data, target, rank):
    draw = data.draw
    space, size, sliding = draw(windows(rank))
    groups, channels, outputs = draw(st.integers(1, 3)), draw(st.integers(1, 19)), draw(st.integers(1, 70))
    inputs, source = channels_in(draw, ["N", groups * channels, *space])
    weights = f"f32{[groups * outputs, channels, *size]}"
    is_given = draw(st.booleans())
    text = model(
        f"{inputs}, w: {weights}" if is_given else inputs,
        f"{'' if is_given else f'w = weight {weights} seeded'}; {source}; "
        f"c = convolve(source, w, groups={groups}, {sliding}); y = c * sigmoid(c)",
        dimensions=f"dim N = {draw(st.sampled_from(['2', '1..3']))}",
    )
    config = {
        "order": draw(st.sampled_from(["rows", "panels", "columns"])),
        "row_blocks": draw(st.integers(1, 9)),
        "column_blocks": draw(st.integers(1, 4)),
    }
    sizes = [{"N": 1}, {"N": 3}]
    check(text, target, sizes, fusion=ONE_KERNEL, schedules=forcing(Direct, **config))


@scaled(10)
@given(st.data(), targets, st.integers(1, 2))
def test_depthwise_convolution_and_windows(data, target, rank):
    draw = data.draw
    space, size, sliding = draw(windows(rank, draw(st.sampled_from([3, 13]))))
    channels = draw(st.integers(1, 37))
    inputs, source = channels_in(draw, ["N", channels, *space])
    outputs, across = channels * draw(st.integers(1, 2)), draw(st.integers(1, 3))
    everywhere = sliding.replace("stride=[", "stride=[1, 1, ").replace("dilation=[", "dilation=[1, 1, ")
    everywhere = everywhere.replace("before=[", f"before=[0, {across - 1}, ").replace("after=[", "after=[0, 0, ")
    text = model(
        inputs,
        f"{source}; w = weight f32{[outputs, 1, *size]} seeded; "
        f"y = relu(convolve(source, w, groups={channels}, {sliding})); "
        f"z = window(source, kind={draw(st.sampled_from(['max', 'sum']))}, size={[1, across, *size]}, {everywhere})",
        "y, z",
        "dim N = 1..3",
    )
    check(text, target, [{"N": 1}, {"N": 3}])


@scaled(6)
@given(st.data(), targets, st.sampled_from([3, 5]), st.booleans())
def test_winograd(data, target, taps, pack_at_load):
    draw = data.draw
    groups, channels, outputs = draw(st.integers(1, 2)), draw(st.integers(8, 21)), draw(st.integers(8, 70))
    inputs, source = channels_in(
        draw, ["N", groups * channels, draw(st.integers(taps, 23)), draw(st.integers(taps, 23))]
    )
    text = model(
        inputs,
        f"{source}; w = weight f32{[groups * outputs, channels, taps, taps]} seeded; "
        f"y = relu(conv2d(source, w, groups={groups}, pad={draw(st.integers(0, 2))}))",
        dimensions=f"dim N = {draw(st.sampled_from(['1', '1..3']))}",
    )
    config = {
        "outputs": draw(st.integers(2, 9 - taps)),
        "panels": draw(st.integers(1, 3)),
        "tiles": draw(st.integers(1, 20)),
    }
    options = {"fusion": ONE_KERNEL, "schedules": forcing(Winograd, **config), "pack_at_load": pack_at_load}
    plan = check(text, target, [{"N": 1}, {"N": 3}], **options)
    assert (templates(plan), len(plan.prepare)) == (["winograd"], pack_at_load)


@scaled(10)
@given(st.data(), targets, st.sampled_from(["f32", "f32", "f64", "i32"]))
def test_matmul(data, target, dtype):
    draw = data.draw
    rows, depth, columns = (draw(st.one_of(st.integers(1, 75), st.just("S"))) for _ in range(3))
    left, right = (draw(st.sampled_from(["", "2, ", "3, 1, ", "3, 2, "])) for _ in range(2))
    is_turned = not right and draw(st.booleans())
    second = f"{columns}, {depth}" if is_turned else f"{right}{depth}, {columns}"
    text = model(
        f"a: {dtype}[{left}{rows}, {depth}], b: {dtype}[{second}], c: {dtype}[{columns}], s: f32[S]",
        f"y = matmul(a, {'transpose(b, order=[1, 0])' if is_turned else 'b'}) + c",
        dimensions="dim S = 1..50",
    )
    assert templates(check(text, target, [{"S": 1}, {"S": 33}, {"S": 48}], disable=frozenset({"thin"}))) == ["direct"]


@scaled(10)
@given(st.data(), targets)
def test_rows_and_scans(data, target):
    draw = data.draw
    shape = draw(st.lists(st.one_of(st.integers(1, 6), st.sampled_from([37, 70, "S"])), min_size=1, max_size=3))
    order = draw(st.permutations(range(len(shape))))
    axes = sorted(draw(st.sets(st.sampled_from(range(len(shape))), min_size=1)))
    text = model(
        f"x: f32[{', '.join(map(str, shape))}], s: f32[S]",
        f"t = transpose(x, order={list(order)}) * 2; top = reduce(t, kind=max, axes={axes}); e = exp(t - top); "
        f"y = e / reduce(e, kind=sum, axes={axes}); z = abs(cumulative_sum(x, axis={axes[0]}))",
        "y, top, z",
        "dim S = 1..70",
    )
    check(text, target, [{"S": 1}, {"S": 37}, {"S": 64}])


@scaled(6)
@given(st.data(), targets)
def test_depth_first_convolutions(data, target):
    draw = data.draw
    wide, stride, taps = draw(st.integers(2, 40)), draw(st.integers(1, 2)), draw(st.sampled_from([2, 3, 5]))
    sliding = f"stride={stride}, pad={draw(st.integers(0, taps // 2))}"
    middle = draw(
        st.sampled_from(
            [
                f"v = weight f32[{wide}, 1, {taps}, {taps}] seeded; b = tanh(depthwise_conv2d(a, v, {sliding}))",
                f"v = weight f32[{wide}, {wide}, {taps}, {taps}] seeded; b = conv2d(a, v, {sliding})",
                f"b = pool2d(a, kind=max, size={taps}, {sliding})",
            ]
        )
    )
    first = draw(st.sampled_from([1, 3]))
    ending = draw(st.sampled_from(["y = b * 2", f"u = weight f32[11, {wide}, 1, 1] seeded; y = conv2d(b, u)"]))
    text = model(
        f"x: f32[N, 5, {draw(st.integers(7, 25))}, {draw(st.integers(7, 25))}]",
        f"w = weight f32[{wide}, 5, {first}, {first}] seeded; "
        f"a = conv2d(x, w, pad={first // 2}) + 1; {middle}; {ending}",
        dimensions="dim N = 1..2",
    )
    schedules = forcing(Pipeline, tile=(1, 64, draw(st.integers(1, 5)), 64))
    assert templates(check(text, target, [{"N": 2}], fusion=ONE_KERNEL, schedules=schedules)) == ["pipeline"]


@pytest.mark.parametrize("pack_at_load", [False, True])
def test_bf16_rounds_the_operands_and_sums_in_float32(pack_at_load):
    body = (
        "u = weight f32[21, 11, 3, 2] seeded; v = weight f32[13, 35] seeded; "
        "y = conv2d({0}x{1}, {0}u{1}, pad=1); z = matmul({0}x{1}, {0}v{1})"
    )
    plain, rounded = (
        parse_sf(model("x: f32[2, 11, 6, 13]", body.format(*wrapping), "y, z"))
        for wrapping in (("", ""), ("cast(cast(", ", to=bf16), to=f32)"))
    )
    check(plain, reference=rounded, precision=DType.BF16, pack_at_load=pack_at_load)


def test_relaxed_math_flushes_denormals_in_its_own_kernel_only():
    body = "y = conv2d(x, w, fast_relaxed_math=true); z = conv2d(x, w)"
    graph = parse_sf(model("x: f32[1, 2, 3, 3], w: f32[4, 2, 1, 1]", body, "y, z"))
    inputs = {"x": np.full((1, 2, 3, 3), 1e-40, np.float32), "w": np.ones((4, 2, 1, 1), np.float32)}
    with packaged(plan_of(graph)) as folder, load(folder, threads=1) as package:
        results = package.run(inputs)
    assert np.all(results["y"] == 0)
    assert np.all(results["z"] == 2 * inputs["x"][0, 0])
    plan = plan_of(graph, cpu_target("aarch64"))
    assert sum("FPCR" in kernel_source(plan, step) for step in plan.steps) == 1


def test_a_range_of_rows_leaves_work_for_every_thread_at_its_low_end():
    body = "u = weight f32[384, 1536] seeded; v = weight f32[1536, 384] seeded; y = matmul(tanh(matmul(x, u)), v)"
    plan = check(model("x: f32[S, 384]", body, dimensions="dim S = 1..8192"), sizes=[{"S": 1}, {"S": 203}])
    assert [step.schedule.column_blocks >= 4 for step in plan.steps] == [True, True]


def test_the_top_of_a_short_range_of_rows_reads_large_weights_once():
    text = model("x: f32[S, 300]", "w = weight f32[300, 5003] seeded; y = matmul(x, w)", dimensions="dim S = 1..4")
    with packaged(check(text, sizes=[{"S": rows} for rows in range(1, 5)])) as folder, load(folder) as package:
        fewest, most = (package.profile({"x": np.ones((rows, 300), np.float32)})[0] for rows in (1, 4))
    assert fewest.tasks == most.tasks


def test_bf16_uses_the_dot_product_instruction():
    text = model("x: f32[168, 256]", "w = weight f32[256, 192] seeded; y = matmul(x, w)")
    plan = plan_of(text, cpu_target("znver4"), precision=DType.BF16)
    source = kernel_source(plan, plan.steps[0])
    assert "vdpbf16ps" in source
    assert "vfmadd" not in source
    assert "call" not in source


@pytest.mark.parametrize("tokens", ["29", "1..40"])
def test_depth_first_matmuls(tokens):
    body = "u = weight f32[13, 50] seeded; v = weight f32[50, 13] seeded; y = matmul(tanh(matmul(x, u)), v) + x"
    text = model("x: f32[2, S, 13]", body, dimensions=f"dim S = {tokens}")
    plan = check(text, sizes=[{"S": 1}, {"S": 35}], fusion=ONE_KERNEL, schedules=forcing(Pipeline, tile=(1, 12, 13)))
    assert templates(plan) == ["pipeline"]


@pytest.mark.parametrize("pack_at_load", [False, True])
def test_siblings_share_one_product(pack_at_load):
    body = (
        "u = weight f32[5, 9, 1, 1] seeded; v = weight f32[48, 9, 1, 1] seeded; w = weight f32[27, 9, 1, 1] seeded; "
        "r = relu(x); a = conv2d(r, u); b = tanh(conv2d(r, v)); c = conv2d(r, w) + 1"
    )
    plan = check(model("x: f32[2, 9, 5, 7]", body, "a, b, c"), fusion=ONE_KERNEL, pack_at_load=pack_at_load)
    assert templates(plan) == ["direct"]


ATTENTION = (
    "s = matmul(q, transpose(k, order=[0, 1, 3, 2])) * 0.3 + mask; "
    "y = transpose(matmul(softmax(s), v), order=[0, 2, 1, 3])"
)


@pytest.mark.parametrize(
    ("arch", "tokens", "mask"), [("x86-64-v3", "1..300", "2, 1, 1, S"), ("x86-64-v4", "147", "S, S")]
)
def test_attention(arch, tokens, mask):
    inputs = f"q: f32[2, 3, S, 10], k: f32[2, 1, S, 10], v: f32[2, 3, S, 13], mask: f32[{mask}]"
    text = model(inputs, ATTENTION, dimensions=f"dim S = {tokens}")
    plan = check(text, SHAPED_LIKE[arch], [{"S": 1}, {"S": 33}, {"S": 288}], fusion=ONE_KERNEL)
    assert templates(plan) == ["pipeline"]


def test_attention_with_whole_blocks_and_whole_rows_masked():
    mask = np.zeros((3, 400), np.float32)
    mask[0, :390], mask[1], mask[2] = -np.inf, -np.inf, np.finfo(np.float32).min
    inputs = "q: f32[1, 1, 3, 8], k: f32[1, 1, 400, 8], v: f32[1, 1, 400, 8], mask: f32[3, 400]"
    check(model(inputs, ATTENTION), inputs={"mask": mask}, fusion=ONE_KERNEL)


@pytest.mark.parametrize(
    ("arch", "multiply", "stack"),
    [
        ("x86-64-v3", "vfmadd231ps.*ymm", "%rsp"),
        ("x86-64-v4", "vfmadd231ps.*zmm", "%rsp"),
        ("aarch64", r"fmla\s+v\d+\.4s", "[sp"),
    ],
)
def test_the_inner_loop_is_full_width_and_spills_nothing(arch, multiply, stack):
    text = model("x: f32[168, 256]", "w = weight f32[256, 192] seeded; y = matmul(x, w)")
    plan = plan_of(text, cpu_target(arch))
    blocks = re.split(r"^\.LBB\w+:", kernel_source(plan, plan.steps[0]), flags=re.M)
    inner = max(blocks, key=lambda block: len(re.findall(multiply, block))).splitlines()
    places = [number for number, line in enumerate(inner) if re.search(multiply, line)]
    assert len(places) >= 32
    assert not [line for line in inner[places[0] : places[-1]] if stack in line]
