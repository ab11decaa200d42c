"""The few speeds from which the cost model works. Only their proportions matter."""

from dataclasses import dataclass
from typing import NamedTuple


class Cache(NamedTuple):
    bytes: int
    bandwidth: float
    """Bytes per second."""


@dataclass(frozen=True)
class Rates:
    launch_seconds: float
    operations: float
    """Single-element arithmetic instructions per second, over the whole processor. A multiply-add is one."""
    caches: tuple[Cache, ...]
    """From the nearest level that prices count, which on a CPU is the second."""
    memory: float
    """Bytes per second."""

    def bandwidth(self, working_set: int) -> float:
        return next((cache.bandwidth for cache in self.caches if working_set <= cache.bytes), self.memory)
