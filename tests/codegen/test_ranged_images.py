"""Windows that move over axes whose size is known only at run time."""

from dataclasses import replace

import pytest
from command_line import sketchfuse, written
from kernels import ONE_KERNEL, assert_close, check, model, plan_of
from onnx_models import random
from tensor_core_cases import TWINS

from sketchfuse.codegen.opencl import MmaPipeline
from sketchfuse.compiler import compile
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.planning import Settings, make_scheduler
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import PackageError, load

RANGES = "dim H = 3..40\ndim W = 3..45"
SIZES = [{"H": 3, "W": 3}, {"H": 4, "W": 45}, {"H": 40, "W": 5}, {"H": 19, "W": 26}, {"H": 40, "W": 45}]
POOL = "kind=max, size=3, stride=2, pad=1"

CASES = {
    "3x3": "w = weight f32[24, 20, 3, 3] seeded; y = relu(conv2d(x, w, pad=1))",
    "unpadded": "w = weight f32[24, 20, 3, 3] seeded; y = conv2d(x, w)",
    "strided": "w = weight f32[9, 20, 5, 5] seeded; y = conv2d(x, w, pad=2, stride=2)",
    "dilated": "w = weight f32[9, 20, 3, 3] seeded; y = conv2d(x, w, pad=2, dilation=2)",
    "depthwise": "w = weight f32[20, 1, 5, 5] seeded; y = depthwise_conv2d(x, w, pad=2)",
    "pooling": f"y = pool2d(x, {POOL})",
    "convolution, pooling": f"w = weight f32[24, 20, 3, 3] seeded; y = pool2d(conv2d(x, w, pad=1), {POOL})",
    "average": "y = pool2d(x, kind=average, size=2, stride=2)",
    "inverted residual": """
        u = weight f32[48, 20, 1, 1] seeded; v = weight f32[48, 1, 3, 3] seeded; w = weight f32[20, 48, 1, 1] seeded
        y = conv2d(relu(depthwise_conv2d(relu(conv2d(x, u)), v, pad=1)), w) + x
    """,
}


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_every_template_that_suits(target, name):
    (device,) = Options(target=target).targets
    text = model("x: f32[2, 20, H, W]", CASES[name], dimensions=RANGES)
    (step,) = plan_of(text, device, fusion=ONE_KERNEL).steps
    ranked = [choice.schedule for choice in make_scheduler(device, Settings()).rank(step.job)]
    best = {schedule.name: schedule for schedule in reversed(ranked)}
    assert name != "3x3" or "winograd" in best
    for schedule in best.values():
        check(text, device, SIZES, fusion=ONE_KERNEL, schedules=lambda _, chosen=schedule: chosen)


NORMED_LINES = model(
    "x: f32[2, 40, 13, W]",
    """
        w = weight f32[2, 20, 3, 3] seeded; c = conv2d(x * x, w, pad=1, groups=2)
        y = c / reduce(abs(c) + 1, kind=sum, axes=[3])
    """,
    dimensions="dim W = 2..40",
)
WIDTHS = [{"W": 2}, {"W": 17}, {"W": 40}]


def test_a_tile_of_whole_lines_ends_where_a_narrow_image_does(target):
    (device,) = Options(target=target).targets
    check(NORMED_LINES, device, WIDTHS, fusion=ONE_KERNEL)


@pytest.mark.long
def test_a_tile_of_whole_lines_ends_there_on_tensor_cores_too(opencl):
    device, config = replace(TWINS, allows_tf32=True), MmaPipeline((1, 2, 2, 40), 0, 32, (1,), (1,), (8,))
    check(NORMED_LINES, device, WIDTHS, tolerance=2e-3, fusion=ONE_KERNEL, schedules=lambda _: config)


def test_a_window_fits_the_shorter_half_of_an_axis():
    body = "y = pool2d(slice(x, axis=3, start=(W + 1) // 2, count=W - (W + 1) // 2), kind=max, size=[1, 3], pad=[0, 1])"
    check(model("x: f32[1, 2, 3, W]", body, dimensions="dim W = 2..40"), sizes=[{"W": 2}, {"W": 19}])


def test_a_window_must_fit_the_smallest_image():
    text = model("x: f32[1, 2, H, W]", "w = weight f32[2, 2, 5, 5] seeded; y = conv2d(x, w)", dimensions=RANGES)
    with pytest.raises(UserError, match="a window of 5 does not fit in 3 padded elements, at the low end of the range"):
        plan_of(text)


def test_the_small_end_of_a_wide_range_has_a_variant_of_its_own(tmp_path, target):
    text = model("x: f32[1, 20, H, W]", CASES["3x3"], dimensions="dim H = 16..320:8\ndim W = 5..300")
    source = written(tmp_path / "m.sf", text)
    with load(compile(source, tmp_path / "package", target=target)) as package:
        ranges = [variant["symbols"] for variant in package.manifest["variants"]]
        assert ranges == [{"H": [16, 80, 8], "W": [5, 75]}, {"H": [16, 320, 8], "W": [5, 300]}]
        assert package.inputs["x"].shape == (1, 20, "H", "W")
        for shape in ((16, 5), (80, 75), (88, 75), (16, 76)):
            inputs = {"x": random(1, 20, *shape)}
            assert_close(package.run(inputs), interpret(parse_sf(text), inputs))
        with pytest.raises(PackageError, match="axis 2 must be from 16 to 320 in steps of 8, as in"):
            package.run({"x": random(1, 20, 328, 9)})
    for subject in ([tmp_path / "package"], [source, "--target", target]):
        assert "x f32[1, 20, 168, 153]" in sketchfuse("run", *subject).err
    sketchfuse("import", source, "-o", tmp_path / "again.sf")
    assert "dim H = 16..320:8" in (tmp_path / "again.sf").read_text()
