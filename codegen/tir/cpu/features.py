"""What LLVM knows of CPUs, and which of their instructions it may use."""

import functools

from tvm.target import Target, codegen

from ...target.cpu import CpuTarget

_BASELINE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}
"""LLVM's names for what every CPU of an architecture has."""
_TUNING_PREFIXES = ("fast-", "slow-", "false-deps-", "prefer-", "no-bypass-delay", "allow-light-", "idiv", "fuse-")
"""Of LLVM's features that only choose among instructions."""


def llvm_attributes(target: CpuTarget) -> list[str]:
    """What leaves LLVM only the instructions that loading checks. The CPU's name would bring in all that it has."""
    baseline = llvm_features(target.triple, _BASELINE_CPUS[target.architecture])
    others = llvm_features(target.triple, target.llvm_cpu) - baseline - set(target.features)
    unchecked = sorted(feature for feature in others if not feature.startswith(_TUNING_PREFIXES))
    # Without this hint LLVM takes vpdpwssd apart for the sake of latency, which a register tile hides anyway.
    hints = ["fast-dpwssd"] if {"avx512vnni", "avxvnni"} & set(target.features) else []
    # Turning a feature off also turns off those that need it, so the wanted ones come last.
    return [*(f"-{feature}" for feature in unchecked), *(f"+{feature}" for feature in (*target.features, *hints))]


@functools.cache
def llvm_features(triple: str, cpu: str) -> frozenset[str]:
    described = Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu})
    return frozenset(map(str, codegen.llvm_get_cpu_features(described)))


def llvm_cpus(triple: str) -> list[str]:
    return list(map(str, codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple}))))
