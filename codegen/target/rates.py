"""The few speeds from which the cost model works. Only their proportions matter."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    launch_seconds: float
    operations: float
    """Single-element arithmetic instructions per second, over the whole processor. A multiply-add is one."""
    caches: tuple[tuple[int, float], ...]
    """For each level from the nearest: the bytes that it holds, and the bytes per second that it moves."""
    memory: float
    """Bytes per second."""

    def bandwidth(self, working_set: int) -> float:
        return next((speed for capacity, speed in self.caches if working_set <= capacity), self.memory)
