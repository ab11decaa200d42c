"""Legal models at the edges of what the CPU's templates and the index algebra assume."""

from dataclasses import replace

import numpy as np
import pytest
from kernels import ONE_KERNEL, check, model, templates

from sketchfuse.codegen.cpu.stencil import SlidingWindow
from sketchfuse.codegen.cpu.winograd import Winograd


@pytest.mark.parametrize("dtype", ["i32", "u8", "f64"])
def test_a_depth_first_link_has_the_type_of_the_epilogue_before_it(dtype):
    body = f"w = weight f32[4, 4, 1, 1] seeded; c = cast(abs(conv2d(x, w)) * 9, to={dtype}); "
    check(model("x: f32[1, 4, 8, 8]", body + "y = pool2d(c, kind=max, size=2, stride=2)"), fusion=ONE_KERNEL)


def test_an_epilogue_may_leave_through_a_reshape_and_come_back():
    body = (
        "w = weight f32[16, 8, 3, 3] seeded; c = conv2d(x, w, pad=1); "
        "y = c + reshape(relu(reshape(c, shape=[1, 16, 49])), shape=c.shape)"
    )

    def winograd(job):
        return replace(Winograd.candidates(job)[0], outputs=2)

    assert templates(check(model("x: f32[1, 8, 7, 7]", body), fusion=ONE_KERNEL, schedules=winograd)) == ["winograd"]


def test_a_reshape_divides_by_an_extent_that_is_a_sum():
    body = "y = exp(transpose(reshape(concat(x, z, axis=0), shape=[N + 1, 2, -1]), order=[1, 0, 2]))"
    check(model("x: f32[N, 8], z: f32[1, 8]", body, dimensions="dim N = 1..5"), sizes=[{"N": 1}, {"N": 5}])


def test_a_bounded_slice_may_be_empty_in_some_runs():
    body = (
        "s = slice(x, axis=1, start=1, count=N - 1); turned = transpose(s, order=[0, 2, 1]); "
        "y = softmax(reshape(turned, shape=[3, 4 * N - 4])); z = reduce(s, kind=sum, axes=[0, 1]); t = turned @ s"
    )
    check(model("x: f32[3, N, 4]", body, "y, z, t", "dim N = 1..5"), sizes=[{"N": 1}, {"N": 5}])


def test_a_thin_product_may_end_in_one_number():
    text = model("x: f32[1, 10], w: f32[10, 17], at: i64[]", "y = gather(reshape(x @ w, shape=[17]), at, axis=0)")
    assert templates(check(text, fusion=ONE_KERNEL)) == ["thin"]


def test_padding_round_nothing_reads_nothing():
    # A read of the empty slice would look up a position outside the table, and be reported.
    body = (
        "rows = gather(table, 2 + iota(count=N) * step); "
        "y = pad(slice(rows, axis=0, start=1, count=N - 1), before=[1, 0], after=[0, 0])"
    )
    text = model("x: f32[N], table: f32[3, 20], step: i64[]", body, dimensions="dim N = 1..3")
    check(text, sizes=[{"N": 1}], inputs={"step": np.array(9)}, fusion=ONE_KERNEL)
    check(text, sizes=[{"N": 3}], inputs={"step": np.array(-1)}, fusion=ONE_KERNEL)


@pytest.mark.parametrize(
    ("shape", "source"), [("1, 203, 20", "transpose(x, order=[0, 2, 1])"), ("1, 20, 203", "x")], ids=["last", "first"]
)
def test_tasks_share_the_one_line_of_a_signal(shape, source):
    body = f"w = weight f32[20, 1, 5] seeded; c = conv({source}, w, groups=20, pad=2); y = {source.replace('x', 'c')}"
    check(model(f"x: f32[{shape}]", body), fusion=ONE_KERNEL, schedules=lambda job: SlidingWindow(6, 8, 64))


def test_weights_that_a_bounded_dimension_selects_are_packed_at_run_time():
    body = "bank = weight f32[4, 3, 3, 3] seeded; y = conv2d(x, slice(bank, axis=0, start=N - 1, count=2))"
    check(model("x: f32[N, 3, 5, 5]", body, dimensions="dim N = 1..3"), sizes=[{"N": 1}, {"N": 3}])
