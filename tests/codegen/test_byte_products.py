"""Products of bytes, and of weights in blocks, on every micro-kernel. Integer sums must be exact."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from c_tools import qemu_aarch64, run
from kernels import ONE_KERNEL, assert_close, packaged, plan_of
from tensor_core_cases import TWINS

from sketchfuse.codegen.build import build_variant
from sketchfuse.codegen.cpu.architectures import LEVELS, cpu_target
from sketchfuse.codegen.emission import kernel_source, tile_listing
from sketchfuse.codegen.opencl import Direct, Mma, Tiled
from sketchfuse.codegen.opencl.profiles import device_profile
from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import Program
from sketchfuse.compiler.fusion.policies import POLICIES
from sketchfuse.ir import DType, TensorType, index, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import difference


def with_features(level, *features):
    return replace(LEVELS[level], features=(*LEVELS[level].features, *features))


TARGETS = {
    "avx512vnni": with_features("x86-64-v4", "avx512vnni"),
    "avxvnni": with_features("x86-64-v3", "avxvnni"),
    "avx512": LEVELS["x86-64-v4"],
    "avx2": LEVELS["x86-64-v3"],
    "sse": LEVELS["x86-64-v2"],
    "neon": LEVELS["aarch64"],
    "sdot": with_features("aarch64", "dotprod"),
    "usmmla": with_features("aarch64", "dotprod", "i8mm"),
}


class Cases:
    """Independent results in one graph, so that one package checks them all."""

    def __init__(self):
        self.builder, self.generator = Builder(), np.random.default_rng(0)
        self.inputs, self.outputs, self.expected = {}, {}, {}

    def codes(self, dtype, *shape, limits=None):
        """A third of them are at the ends of the range, where an instruction would saturate."""
        low, high = limits or dtype.limits
        drawn = self.generator.integers(low - (high - low) // 4, high + (high - low) // 4, shape)
        return np.clip(drawn, low, high).astype(np.int16).astype(dtype.numpy)

    def given(self, array, shape=None):
        value = self.builder.input("x", TensorType(DType.of(array.dtype), shape or array.shape))
        self.inputs[value.name] = array
        return value

    def add(self, name, operator, *operands, expected):
        values = (self.builder.constant(part) if isinstance(part, np.ndarray) else part for part in operands)
        self.outputs[name], self.expected[name] = self.builder.add(operator, *values, name=name), expected

    def matmul(self, name, left, right, zeros=(3, 0), is_constant=True, shape=None):
        zeros = [np.array(zero, side.dtype) for zero, side in zip(zeros, (left, right), strict=True)]
        expected = (left.astype(np.int64) - zeros[0]) @ (right.astype(np.int64) - zeros[1])
        operands = self.given(left, shape), right if is_constant else self.given(right)
        self.add(name, ops.MatMulInteger(), *operands, *zeros, expected=expected.astype(np.int32))

    def conv(self, name, x, weights, zeros=(131, 0), order=None, **settings):
        zeros = [np.array(zero, side.dtype) for zero, side in zip(zeros, (x, weights), strict=True)]
        builder = Builder()
        centred = (
            builder.constant(side.astype(np.int64) - zero) for side, zero in zip((x, weights), zeros, strict=True)
        )
        (expected,) = interpret(builder.finish({"y": builder.add(ops.Conv(**settings), *centred)}), {}).values()
        source = self.given(x if order is None else np.ascontiguousarray(x.transpose(order)))
        if order is not None:
            source = self.builder.add(ops.Transpose(tuple(map(order.index, range(x.ndim)))), source)
        self.add(name, ops.ConvInteger(**settings), source, weights, *zeros, expected=expected.astype(np.int32))

    def requantised(self, name, left, right, dtype):
        """With ties, and with results far outside both 8 and 32 bits."""
        scales = (2.0 ** self.generator.choice([-9, -8, -1, 40], right.shape[1])).astype(np.float32)
        one, zero = np.array(1, np.float32), np.array(3, dtype.numpy)
        expected = np.clip(np.rint(left.astype(float) @ right * scales) + 3, *dtype.limits).astype(dtype.numpy)
        operands = self.given(left), one, np.zeros((), np.uint8), right, scales, np.zeros((), np.int8), one, zero
        self.add(name, ops.QLinearMatMul(), *operands, expected=expected)

    def blocks(self, name, rows, dtype, shape, size, has_zeros=False, scale=DType.F32, **settings):
        x, codes = self.generator.standard_normal((rows, shape[0]), np.float32), self.codes(dtype, *shape)
        counts = (index.ceiling_divide(shape[0], size), shape[1])
        scales = self.generator.uniform(0.5, 2, counts).astype(scale.numpy)
        zeros = self.codes(dtype, *counts) if has_zeros else np.zeros((), dtype.numpy)
        all_zeros, all_scales = (
            np.repeat(np.broadcast_to(part, counts), size, 0)[: shape[0]].astype(float) for part in (zeros, scales)
        )
        expected = x @ ((codes.astype(float) - all_zeros) * all_scales)
        weights = self.builder.add(
            ops.DequantizeLinear(0, size, DType.F32), *map(self.builder.constant, (codes, scales, zeros))
        )
        self.add(name, ops.MatMul(**settings), self.given(x), weights, expected=expected.astype(np.float32))

    def graph(self):
        return self.builder.finish(self.outputs)


U8, I8, U4, I4 = DType.U8, DType.I8, DType.U4, DType.I4


def usual_cases():
    cases = Cases()
    codes = cases.codes
    cases.matmul("ragged", codes(U8, 13, 37), codes(I8, 37, 21))
    small = codes(I8, 48, 35, limits=(-64, 64))
    small[4:6, 3], small[46:, 34], small[20:22, 17] = 127, -128, (64, 65)
    cases.matmul("small_weights", np.maximum(codes(U8, 7, 48), np.uint8(255) * (np.arange(7) == 2)[:, None]), small)
    cases.matmul("computed", codes(I8, 2, 5, 22), codes(U8, 2, 22, 19), zeros=(-7, 120), is_constant=False)
    cases.conv("padded", codes(U8, 1, 3, 9, 6), codes(I8, 10, 3, 3, 3), stride=2, pad=1)
    cases.conv("depthwise", codes(U8, 1, 19, 4, 5), codes(I8, 19, 1, 3, 3), pad=1, groups=19)
    cases.requantised("requantised", codes(U8, 5, 8), codes(I8, 8, 85), U8)
    cases.blocks("vector", 1, U4, (72, 19), 32, has_zeros=True, scale=DType.F16)
    cases.blocks("decoded", 15, I8, (64, 10), 16)
    cases.blocks("rounded", 3, I4, (64, 18), 32, scale=DType.BF16, activation_bits=8)
    return cases


def rarer_cases():
    cases = Cases()
    codes = cases.codes
    cases.matmul("ranged", codes(U8, 11, 64), codes(U8, 64, 70), (255, 1), shape=(index.symbol("N", 1, 40), 64))
    cases.conv("grouped", codes(I8, 2, 12, 11), codes(U8, 6, 4, 3), (-128, 140), pad=(2, 1), dilation=2, groups=3)
    cases.conv("multiplied", codes(U8, 1, 3, 6, 7), codes(U8, 6, 1, 5, 2), (9, 77), pad=(3, 0, 1, 2), groups=3)
    cases.conv("tall", codes(U8, 1, 16, 20, 2), codes(I8, 16, 1, 19, 2), pad=(9, 1), stride=(2, 1), groups=16)
    cases.requantised("signed", codes(U8, 5, 8), codes(I8, 8, 48), I8)
    cases.conv("channels_last", codes(U8, 1, 3, 5, 21), codes(I8, 16, 3, 2, 2), order=(0, 2, 3, 1), stride=2, pad=1)
    cases.blocks("rounded_bytes", 9, U8, (136, 33), 64, has_zeros=True, activation_bits=8)
    cases.blocks("finely_rounded", 7, I8, (128, 130), 128)
    cases.blocks("odd_blocks", 2, I4, (30, 8), 6, has_zeros=True)
    return cases


def check(cases, outputs):
    for name, expected in cases.expected.items():
        if "rounded" in name:
            assert difference(outputs[name], expected) < (4e-5 if name == "finely_rounded" else 1e-2), name
        else:
            assert_close({name: outputs[name]}, {name: expected})


def run_here(cases, target, **settings):
    plan = plan_of(cases.graph(), target, **settings)
    with packaged(plan) as folder, load(folder) as package:
        check(cases, package.run(cases.inputs))
    return plan


def runs_here(name):
    """`native` leaves out AVX-VNNI where there is AVX-512."""
    features = {*cpu_target().features, *Path("/proc/cpuinfo").read_text().replace("_", "").split()}
    return TARGETS[name].architecture == "x86_64" and set(TARGETS[name].features) <= features


@pytest.mark.parametrize("name", list(filter(runs_here, TARGETS)))
def test_each_x86_form_that_this_cpu_has(name):
    used = set(re.findall(r"micro_kernel=(\w+)", tile_listing(run_here(usual_cases(), TARGETS[name]))))
    assert used == {"multiply_add", *(["vpdpbusd"] if "vnni" in name else ["pmaddubsw", "pmaddwd"])}


@pytest.mark.long
def test_opencl(opencl):
    for cases, profile in ((usual_cases(), "desktop"), (rarer_cases(), "cpu")):
        run_here(cases, device_profile(profile))


def word_cases():
    cases = Cases()
    codes = cases.codes
    cases.matmul("ragged", codes(U8, 13, 76), codes(I8, 76, 21))
    cases.matmul("copied", codes(U8, 19, 144), codes(I8, 144, 40), shape=(index.symbol("N", 1, 40), 144))
    cases.conv("filled", codes(U8, 1, 16, 5, 6), codes(I8, 10, 16, 3, 3), order=(0, 2, 3, 1), stride=2, pad=1)
    cases.conv("grouped", codes(U8, 2, 24, 7), codes(I8, 6, 12, 3), (0, 0), pad=(2, 1), groups=2)
    return cases


def for_products(schedule):
    """Keeps each product apart from the sums that correct for its zero points, and gives it this schedule."""
    apart = frozenset({"reductions", "depth-first"})
    return {"disable": apart, "schedules": lambda job: schedule if job.is_one_product else None}


@pytest.mark.parametrize("schedule", [Direct(3, 4, 3, 2, 2, 2), Tiled(2, 4, 4, 4, 2, 2, 2, splits=2)], ids=str)
def test_opencl_takes_four_bytes_at_a_time(opencl, schedule):
    profile = replace(device_profile("desktop"), integer_dot=True)
    plan = run_here(word_cases(), profile, pack_at_load=schedule.name == "tiled", **for_products(schedule))
    assert tile_listing(plan).count("words=True") == 4


DRIVERS = {
    "khronos": """
        #define __opencl_c_integer_dot_product_input_4x8bit_packed 1
        #define dot_4x8packed_us_int(a, b) sum_of(convert_int4(as_uchar4(a)) * convert_int4(as_char4(b)))""",
    "arm": """
        #define cl_arm_integer_dot_product_int8 1
        #define arm_dot signed_dot
        int signed_dot(char4 a, char4 b) { return sum_of(convert_int4(a) * convert_int4(b)); }""",
}
"""Their functions, as the extensions define them."""


@pytest.mark.parametrize("driver", DRIVERS)
def test_each_drivers_dot_product_gives_exact_sums(opencl, driver, tmp_path):
    cases = Cases()
    cases.matmul("y", cases.codes(U8, 5, 64), cases.codes(I8, 64, 12))
    variant = build_variant(plan_of(cases.graph(), device_profile("mali")), "model")
    preamble = "int sum_of(int4 x) { return x.x + x.y + x.z + x.w; }" + DRIVERS[driver]
    assert any("sf_dot_bytes" in source.text for source in variant.sources)
    sources = tuple(replace(source, text=f"{preamble}\n{source.text}") for source in variant.sources)
    write_package(Program("model", {}, (replace(variant, sources=sources),)), tmp_path)
    with load(tmp_path, cache=False) as package:
        check(cases, package.run(cases.inputs))


@pytest.mark.long
@pytest.mark.parametrize("schedule", [Mma(16, 32, 1, 2, 1, 1, 2), Mma(16, 16, 1, 1, 1, 2, 2, splits=2)], ids=str)
def test_tensor_cores(opencl, schedule):
    cases = word_cases()
    cases.matmul("computed", cases.codes(I8, 2, 5, 22), cases.codes(U8, 2, 22, 19), (-7, 120), is_constant=False)
    cases.conv("stem", cases.codes(U8, 1, 3, 9, 6), cases.codes(I8, 10, 3, 3, 3), stride=2, pad=1)
    assert tile_listing(run_here(cases, TWINS, **for_products(schedule))).count("instruction=bytes") == 6


def test_rarer_forms():
    run_here(rarer_cases(), cpu_target())


@pytest.mark.long
@pytest.mark.parametrize("name", ["neon", "sdot", "usmmla"])
def test_arm_under_qemu(name, tmp_path):
    qemu, cases = qemu_aarch64(), usual_cases()
    plan = plan_of(cases.graph(), TARGETS[name])
    assert name == "neon" or f"micro_kernel={name}" in tile_listing(plan)
    write_package(Program("model", {}, (build_variant(plan, "model"),)), tmp_path / "package", runner=True)
    arguments = []
    for flag, arrays in (("--input", cases.inputs), ("--expect", cases.expected)):
        for key, array in arrays.items():
            np.save(tmp_path / f"{key}.npy", array)
            arguments += [flag, f"{key}={tmp_path / key}.npy"]
    report = run(
        *qemu, "-cpu", "max", tmp_path / "package/model-runner", *arguments, "--tolerance", "1e-2", "--runs", "0"
    )
    errors = dict(re.findall(r"(vector|decoded): relative error (\S+),", report))
    assert len(errors) == 2 and all(float(error) < 1e-6 for error in errors.values()), report


def test_avx_vnni_is_encoded_for_cpus_without_avx512():
    cases = Cases()
    cases.matmul("y", cases.codes(U8, 12, 64), cases.codes(I8, 64, 48))
    plan = plan_of(cases.graph(), cpu_target("alderlake"))
    assert re.search(r"\{vex\}\s+vpdpbusd\s.*%ymm", kernel_source(plan, *plan.steps))


def test_products_in_one_pipeline():
    """Two products of computed bytes around a requantisation, in every way that the pipeline offers."""
    cases = Cases()
    builder, one = cases.builder, np.float32(1)
    query, keys, values = (cases.given(cases.codes(dtype, 2, 21, 12)) for dtype in (U8, I8, I8))
    scores = builder.add(ops.ByteMatMul(), query, builder.add(ops.Transpose((0, 2, 1)), keys))
    scaled = builder.add(ops.Cast(DType.F32), scores), builder.constant(1024 * one), builder.constant(100, U8)
    cases.outputs["y"] = builder.add(ops.ByteMatMul(), builder.add(ops.Quantize(), *scaled), values)
    cases.expected = interpret(cases.graph(), cases.inputs)
    (step,) = run_here(cases, cpu_target(), fusion=ONE_KERNEL).steps
    lanes = cpu_target().lanes()
    streamed = replace(
        step.schedule, tile=(1, lanes, 12), chunk=8, rows=(4, 4), columns=(lanes, lanes), transposed=True
    )
    run_here(cases, cpu_target(), fusion=ONE_KERNEL, schedules=lambda job: streamed)
    run_here(cases, cpu_target(), fusion=POLICIES["none"])
