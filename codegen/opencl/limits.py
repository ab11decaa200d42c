"""What every OpenCL schedule must keep to."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import lru_cache

from sketchfuse.ir import index
from sketchfuse.ir.fusion.stencil import is_stencil
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.ops.components.contractions import Contraction
from sketchfuse.ir.types import DType

from .. import cost
from ..schedule import Job, TileSchedule
from ..target.device import MOST_ELEMENTS, VECTOR_WIDTHS, DeviceProfile
from ..tile.operations import Axis, Lanes
from .tensor_cores import instruction_for

OVERLAP = 0.75
"""The share of a kernel's traffic that its arithmetic hides, or the other way round."""
ITEMS_FILLING_A_UNIT = 1024
POINTER_BYTES = 8
INT_BYTES = 4
SPARE_ARGUMENTS = 16
"""Room for the sizes of symbols, and for the status."""
STRETCH_LOCAL_BYTES = 4096
"""A stretch keeps the addresses of its buffers in local memory."""
STEP_SECONDS = 2e-6
"""The least that a kernel takes in a stretch."""
LONGEST_BRIEF_SECONDS = 8e-6
"""The host takes about this long over a launch, so longer kernels hide it."""


@lru_cache(maxsize=256)
def profile(job: Job) -> DeviceProfile:
    """The device as this job has it."""
    assert isinstance(job.target, DeviceProfile)
    return _in_stretch(job.target) if job.target.stretch_items and _is_brief(job) else job.target


@lru_cache(maxsize=16)
def _in_stretch(device: DeviceProfile) -> DeviceProfile:
    rates, local_bytes = replace(device.rates, launch_seconds=STEP_SECONDS), device.local_memory_bytes
    return replace(device, is_in_stretch=True, rates=rates, local_memory_bytes=local_bytes - STRETCH_LOCAL_BYTES)


def _is_brief(job: Job) -> bool:
    """A rough price, which must not depend on the schedule. One work-group on each compute unit reaches a third of
    the speed of memory, except for weights, which a stretch fetches ahead."""
    rates, sketch = job.target.rates, job.sketch
    products = [root for root in sketch.roots if isinstance(root.operator, Contraction) and not is_stencil(root)]
    tensors = (*sketch.inputs, *sketch.outputs)
    seconds = sum(cost.touched_bytes(job, value) * (1 if value.is_constant else 3) for value in tensors) / rates.memory
    for root in sketch.roots:
        # As a multiple of the device's rate of plain operations.
        if root not in products:
            speed = 1 / 8
        elif instruction := instruction_for(job, root):
            speed = instruction.cell / 2
        else:
            speed = 1 / 2
        seconds += cost.root_operations(root) / (rates.operations * speed)
    is_relaxed = any(convolution.fast_relaxed_math for convolution in job.convolutions)
    return seconds < LONGEST_BRIEF_SECONDS and not is_relaxed


def filling_items(device: DeviceProfile) -> int:
    """How many work-items keep the whole device busy."""
    return device.compute_units * (device.stretch_items if device.is_in_stretch else ITEMS_FILLING_A_UNIT)


def vector_lanes(job: Job) -> int:
    """For kernels that do little but move their elements. A load takes 16 bytes at most."""
    has_halves = job.precision == DType.F16 or all(value.dtype == DType.F16 for value in job.sketch.outputs)
    return 8 if profile(job).compute_capability and has_halves else profile(job).vector_lanes


def dividing(width: int, extent: Dimension) -> int:
    """The largest factor of `width` that divides the extent, whatever its symbols are."""
    return math.gcd(width, *(factor for _, factor in index.terms(extent)))


def divides(width: int, extent: Dimension) -> bool:
    """Whatever the extent's symbols are."""
    return dividing(width, extent) == width


def lanes_along(axis: Axis, most: int) -> Lanes:
    """The widest vectors that tile the axis and every block of it."""
    width = dividing(most, axis.variable.extent)
    for end in () if axis.is_whole else (axis.range.start, axis.range.stop):
        width = dividing(width, end)
    return Lanes(axis.variable, width)


def power_of_two(at_most: float) -> int:
    """The largest within a limit, but at least 1."""
    return 1 << max(int(at_most), 1).bit_length() - 1


def is_power_of_two(number: int) -> bool:
    return number == power_of_two(number)


def usual_group_size(job: Job) -> int:
    device = profile(job)
    return device.stretch_items if device.is_in_stretch else power_of_two(min(128, device.max_group_size))


def overhead_seconds(job: Job, rereads: float = 1) -> float:
    """As `cost` has it, except that a kernel in a stretch has no launch of its own."""
    return cost.overhead_seconds(job, rereads) - (job.target.rates.launch_seconds - profile(job).rates.launch_seconds)


def with_overhead(job: Job, root_seconds: float, rereads: float) -> float:
    """A whole kernel's time. Some groups multiply while others load and store, which hides most of the shorter."""
    traffic = cost.overhead_seconds(job, 0) - job.target.rates.launch_seconds
    return overhead_seconds(job, rereads) + root_seconds - OVERLAP * min(traffic, root_seconds)


def vector_width(rule: str, name: str, width: int) -> Verdict:
    return ACCEPTED if width in VECTOR_WIDTHS else Verdict(rule, f"{name} must be one of {VECTOR_WIDTHS}, not {width}")


@dataclass(frozen=True)
class DeviceSchedule(TileSchedule):
    @abstractmethod
    def check(self, job: Job) -> Verdict:
        """Whether the config makes sense. The device's limits are checked afterwards."""

    @abstractmethod
    def work_items(self) -> int:
        """In one work-group."""

    def local_bytes(self, job: Job) -> int:
        return 0

    def joins_stretch(self, job: Job) -> bool:
        device = profile(job)
        return device.is_in_stretch and self.work_items() == device.stretch_items and not job.uses_image

    def supports(self, job: Job) -> Verdict:
        verdict = self.check(job)
        if not verdict:
            return verdict
        device, sketch = profile(job), job.sketch
        for value in (*sketch.inputs, *sketch.producers):
            if (count := index.largest(value.type.elements)) > MOST_ELEMENTS:
                return Verdict("index-width", f"{value.name!r} has {count} elements; OpenCL kernels count in 32 bits")
            if value.dtype == DType.F64 and not device.double_precision:
                return Verdict("device-limit", f"{value.name!r} is f64, which the device profile {device.name} lacks")
        stored = [*(value.type for value in (*sketch.inputs, *sketch.outputs)), *self.temporaries(job)]
        arguments = (len(stored) + len(sketch.roots)) * (POINTER_BYTES + INT_BYTES) + SPARE_ARGUMENTS * INT_BYTES
        for needed, limit, unit in (
            (self.work_items(), device.max_group_size, "work-items in a group"),
            (self.local_bytes(job), device.local_memory_bytes, "bytes of local memory"),
            (arguments, device.max_parameter_bytes, "bytes of arguments"),
            (max(tensor.largest_bytes for tensor in stored), device.max_allocation_bytes, "bytes in one buffer"),
        ):
            if needed > limit:
                return Verdict("device-limit", f"it needs {needed} {unit}; the profile {device.name} allows {limit}")
        return ACCEPTED
