"""LLVM may use only the instructions that loading checks the CPU for."""

import re

import pytest
from c_tools import qemu_aarch64, run
from command_line import written
from kernels import model, plan_of
from tvm.target import Target, codegen

from sketchfuse.codegen.cpu.architectures import LEVELS, cpu_target
from sketchfuse.codegen.emission import kernel_source
from sketchfuse.codegen.target.features import required_features
from sketchfuse.codegen.tir.cpu.features import llvm_attributes
from sketchfuse.compiler import compile
from sketchfuse.ir.errors import UserError

# What the two architectures themselves promise, and LLVM's switches that are no instructions.
ALWAYS_THERE = {"64bit", "64bit-mode", "cmov", "cx8", "fxsr", "mmx", "nopl", "sse", "sse2", "x87", "fp-armv8"}
NO_INSTRUCTIONS = {"macrofusion", "vzeroupper", "enable-select-opt", "use-postra-scheduler", "ete", "trbe"}
HINTS = ("fast-", "slow-", "false-deps-", "prefer-", "no-bypass-delay", "allow-light-", "idiv", "fuse-")

PADDED = model("x: f32[1, 16, 12, 12]", "w = weight f32[32, 16, 3, 3] seeded; y = conv2d(x, w, pad=1)")


def every_target():
    yield from (cpu_target(), *LEVELS.values())
    for triple in ("x86_64-linux-gnu", "aarch64-linux-gnu"):
        for name in codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple})):
            try:
                yield cpu_target(str(name))
            except UserError:
                continue  # It is below the lowest level.


def test_llvm_gets_exactly_the_checked_features_for_every_name():
    targets = list(every_target())
    assert {"ampere1b", "diamondrapids", "znver5", "apple-m4"} <= {target.name for target in targets}
    for target in targets:
        settings = {"mtriple": target.triple, "mcpu": target.llvm_cpu, "mattr": llvm_attributes(target)}
        enabled = set(map(str, codegen.llvm_get_cpu_features(Target({"kind": "llvm", **settings}))))
        instructions = {name for name in enabled - ALWAYS_THERE - NO_INSTRUCTIONS if not name.startswith(HINTS)}
        assert instructions == {feature.name for feature in required_features(target)}, target.name


def test_a_package_runs_wherever_it_loads(tmp_path):
    """Ampere1B has CSSC's scalar `smax`, which this emulated CPU lacks, though it has all that is checked."""
    qemu = (*qemu_aarch64(), "-cpu", "max")
    package = compile(written(tmp_path / "m.sf", PADDED), tmp_path / "package", arch="ampere1b", runner=True)
    assert "first run" in run(*qemu, package / "model-runner", "--runs", "0")
    assert "this CPU lacks" in run(*qemu[:-1], "cortex-a53", package / "model-runner", status=2)


@pytest.mark.parametrize(
    ("arch", "unchecked"), [("diamondrapids", r"push2|pushp|ccmp|\{nf\}"), ("ampere1b", r"\t[su]m(in|ax)\t[wx]")]
)
def test_kernels_hold_no_unchecked_instruction(arch, unchecked):
    plan = plan_of(PADDED, cpu_target(arch))
    assert not re.search(unchecked, "".join(kernel_source(plan, step) for step in plan.steps))
