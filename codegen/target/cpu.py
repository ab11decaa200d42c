"""What schedules and the cost model know about a CPU."""

from dataclasses import dataclass

from .rates import Rates

ASSUMED_CORES = 2
"""A package serves any number of threads. Estimates assume few, where arithmetic weighs most."""

ASSUMED_HERTZ = 3e9


@dataclass(frozen=True)
class CpuTarget:
    name: str
    """As `--arch` spells it."""
    architecture: str
    """`x86_64` or `aarch64`."""
    llvm_cpu: str
    """What LLVM tunes for."""
    features: tuple[str, ...]
    """The instruction sets that kernels may use, in LLVM's spelling. Loading checks them against the CPU."""
    vector_bytes: int
    registers: int
    level1_bytes: int = 32 << 10
    level2_bytes: int = 512 << 10
    """Per core, as is level 1."""

    @property
    def triple(self) -> str:
        return f"{self.architecture}-linux-gnu"

    @property
    def multiplies_bf16(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def rates(self) -> Rates:
        cycles = ASSUMED_CORES * ASSUMED_HERTZ
        caches = ((ASSUMED_CORES * self.level2_bytes, 16 * cycles), (16 << 20, 10 * cycles))
        return Rates(1e-6, 2 * (self.vector_bytes // 4) * cycles, caches, 5 * cycles)
