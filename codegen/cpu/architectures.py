"""Describes the CPU that `--arch` names."""

import platform
from dataclasses import replace
from pathlib import Path

from sketchfuse.ir.errors import UserError

from ..target.cpu import CpuTarget
from ..target.features import checked_features

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

LEVELS = {
    "x86-64-v2": CpuTarget("x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 16, level2_bytes=256 << 10),
    "x86-64-v3": CpuTarget("x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 16),
    "x86-64-v4": CpuTarget("x86-64-v4", "x86_64", "x86-64-v4", _V4, 64, 32, level2_bytes=1 << 20),
    "aarch64": CpuTarget("aarch64", "aarch64", "generic", ("neon",), 16, 32),
}
_EXTRAS = {"x86-64-v3": ("avxvnni",), "x86-64-v4": ("avx512bf16", "avx512vnni"), "aarch64": ("dotprod", "i8mm")}
"""What `native` adds to a level, where this CPU has it: the instructions of micro-kernels."""
_LINUX_SPELLINGS = {
    "pni": "sse3", "sse4_1": "sse4.1", "sse4_2": "sse4.2", "bmi1": "bmi", "avx_vnni": "avxvnni",
    "avx512_bf16": "avx512bf16", "avx512_vnni": "avx512vnni", "asimddp": "dotprod",
}  # fmt: skip


def cpu_target(arch: str = "native") -> CpuTarget:
    if arch == "native":
        return _this_cpu()
    return LEVELS[arch] if arch in LEVELS else _llvm_cpu(arch)


def _best_level(features: set[str]) -> CpuTarget | None:
    return next((level for level in reversed(LEVELS.values()) if features >= set(level.features)), None)


def _this_cpu() -> CpuTarget:
    """The highest level that this CPU has, with its own caches and extras."""
    flags = {_LINUX_SPELLINGS.get(flag, flag) for flag in Path("/proc/cpuinfo").read_text().split()}
    level = LEVELS["aarch64"] if platform.machine() == "aarch64" else _best_level(flags)
    if level is None:
        raise UserError(f"there are no schedules for this CPU; compile for one of --arch {', '.join(LEVELS)}")
    level = replace(level, features=(*level.features, *(name for name in _EXTRAS.get(level.name, ()) if name in flags)))
    sizes = {
        int((cache / "level").read_text()): int((cache / "size").read_text().strip().removesuffix("K")) << 10
        for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")
        if (cache / "size").exists() and (cache / "type").read_text().strip() != "Instruction"
    }
    return replace(level, level1_bytes=sizes.get(1, level.level1_bytes), level2_bytes=sizes.get(2, level.level2_bytes))


def _llvm_cpu(name: str) -> CpuTarget:
    """A CPU by LLVM's name: the tiles of its level, and those of its instruction sets that loading can check."""
    from ..tir.cpu.features import llvm_cpus, llvm_features  # Only such a name is worth loading TVM for.

    for level in (LEVELS["x86-64-v2"], LEVELS["aarch64"]):
        if name in llvm_cpus(level.triple):
            features = checked_features(level.architecture) & llvm_features(level.triple, name)
            if found := _best_level(features):
                return replace(found, name=name, llvm_cpu=name, features=tuple(sorted(features)))
    raise UserError(f"--arch: {name!r} is not native, {', '.join(LEVELS)} or LLVM's name for a CPU of those levels")
