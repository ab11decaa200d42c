"""The schedules of the serial components. They have nothing to choose, and serve both targets.

Each independent row is one task on a CPU, and one work-item on a device.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from sketchfuse.ir import index, ops
from sketchfuse.ir.graph import Node
from sketchfuse.ir.ops.components.serial import Serial
from sketchfuse.ir.types import DType, TensorType

from . import cost
from .schedule import Job, Schedule

_SECONDS_A_STEP = 2e-9


@dataclass(frozen=True)
class SerialSchedule(Schedule):
    component: ClassVar[type[Serial]]

    @classmethod
    def suits(cls, job: Job) -> bool:
        return isinstance(job.sketch.nodes[0].operator, cls.component)

    @classmethod
    def candidates(cls, job: Job) -> Iterable[Self]:
        return [cls()]

    def estimate(self, job: Job) -> float:
        steps = self.steps(job.sketch.nodes[0])
        return job.target.rates.launch_seconds + cost.traffic_seconds(job) + steps * _SECONDS_A_STEP

    @abstractmethod
    def steps(self, node: Node) -> float:
        """Roughly how many elements a likely run moves or compares."""

    def emit(self, job: Job, new_function: Callable[[], Any]) -> None:
        from .tir import serial  # This loads TVM.

        serial.emit(new_function(), job.sketch.nodes[0])


@dataclass(frozen=True)
class Scattering(SerialSchedule):
    name = "scatter"
    component = ops.Scatter

    def steps(self, node: Node) -> float:
        return index.likely(node.inputs[2].type.elements)


@dataclass(frozen=True)
class HeapSort(SerialSchedule):
    name = "heap_sort"
    component = ops.ArgSort

    def steps(self, node: Node) -> float:
        kept = index.likely(node.output.type.elements)
        return index.likely(node.inputs[0].type.elements) + 4 * kept * math.log2(kept)

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        """The heap's keys. Its positions are in the result."""
        (node,) = job.sketch.nodes
        return (TensorType(node.inputs[0].dtype.arithmetic, node.output.shape),)


@dataclass(frozen=True)
class Suppression(SerialSchedule):
    name = "suppress"
    component = ops.Suppress

    def steps(self, node: Node) -> float:
        return index.likely(node.inputs[1].type.elements) + 8 * index.likely(node.output.type.elements)

    def temporaries(self, job: Job) -> tuple[TensorType, ...]:
        """The heap's keys and positions."""
        scores = job.sketch.nodes[0].inputs[1]
        return TensorType(scores.dtype.arithmetic, scores.shape), TensorType(DType.I64, scores.shape)


def serial_schedule(node: Node) -> SerialSchedule:
    schedules = Scattering(), HeapSort(), Suppression()
    return next(schedule for schedule in schedules if isinstance(node.operator, schedule.component))
