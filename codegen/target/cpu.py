"""What schedules and the cost model know about a CPU."""

import math
from dataclasses import dataclass
from functools import cached_property

from sketchfuse.ir.types import DType

from .rates import Cache, Rates

FEW_CORES, MANY_CORES = 2, 16
"""A package serves any number of threads. Unless it is for one machine, it is priced for few cores, where arithmetic
weighs most, and cut into tasks for many."""

CORES_THAT_SATURATE_MEMORY = 12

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
    cores: int | None = None
    """Of the machine to schedule for."""

    @property
    def triple(self) -> str:
        return f"{self.architecture}-linux-gnu"

    @property
    def priced_cores(self) -> int:
        return self.cores or FEW_CORES

    @property
    def most_cores(self) -> int:
        return self.cores or MANY_CORES

    def lanes(self, dtype: DType = DType.F32) -> int:
        """Of a register. Narrower types count as 32 bits, which most of their arithmetic needs."""
        return self.vector_bytes // max(dtype.arithmetic.size, 4)

    @cached_property
    def rates(self) -> Rates:
        cores = self.priced_cores
        cycles, memory_cycles = cores * ASSUMED_HERTZ, min(cores, CORES_THAT_SATURATE_MEMORY) * ASSUMED_HERTZ
        # In each cycle, a core issues two vector instructions, and moves 16, 10 or 5 bytes from a level.
        level2 = Cache(cores * self.level2_bytes, 16 * cycles)
        level3 = Cache(max(16, 2 * cores) << 20, 10 * cycles)
        return Rates(
            launch_seconds=1e-6 * max(math.log2(cores) / 2, 1),
            operations=2 * self.lanes() * cycles,
            caches=(level2, level3),
            memory=5 * memory_cycles,
        )
