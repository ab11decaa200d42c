"""What schedules and the cost model know about an OpenCL device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .rates import Cache, Rates

MOST_ELEMENTS = (1 << 31) - (1 << 20)
"""Subscripts are 32 bits wide, and the last work-group may count some way past the end."""

VECTOR_WIDTHS = (1, 2, 3, 4, 8, 16)


@dataclass(frozen=True)
class DeviceProfile:
    """The limits default to what any OpenCL 1.2 GPU with the full profile has."""

    name: str
    rates: Rates
    compute_units: int = 1
    fast_local_memory: bool = False
    """Whether work-groups gain by sharing operands through local memory. If not, schedules use registers alone."""
    is_cpu: bool = False
    vector_lanes: int = 4
    """The float32 lanes that one work-item should handle at a time."""
    accumulators: int = 16
    """How many sums a work-item can hold in registers, beside its operands."""
    max_group_size: int = 256
    local_memory_bytes: int = 32 << 10
    max_parameter_bytes: int = 1024
    max_allocation_bytes: int = 1 << 30
    max_image_size: tuple[int, int] = (8192, 8192)
    """Width and height; zeros for a device without images."""
    half_arithmetic: bool = False
    integer_dot: bool = False
    """Whether one instruction multiplies and adds four pairs of bytes. Kernels that count on it also run without."""
    double_precision: bool = False
    exact_division: bool = False
    """Whether it can round float32 division and square roots correctly."""
    tried_on: str = ""
    """The devices on which packages for this profile have run. Empty if there are none."""
    compute_capability: int = 0
    """NVIDIA's, as 80 for 8.0, if kernels may hold PTX. They then use tensor cores."""
    twins: bool = False
    """Whether each PTX instruction gives way to its twin in plain OpenCL C, which any device can run, slowly."""
    allows_tf32: bool = False
    """Whether tensor cores may round float32 operands to 11 bits."""
    stretch_items: int = 0
    """The size of the work-groups that run a stretch of brief kernels in one launch; 0 for no stretches."""
    is_in_stretch: bool = False
    """Whether this is the device as a kernel in a stretch has it: with one work-group on each compute unit."""

    @property
    def has_wgmma(self) -> bool:
        return self.compute_capability == 90


DESKTOP = DeviceProfile(
    "desktop",
    Rates(4e-6, 3e13, (Cache(24 << 20, 4e12),), 2.5e12),
    compute_units=132,
    fast_local_memory=True,
    accumulators=64,
    max_allocation_bytes=8 << 30,
    max_image_size=(16384, 16384),
    double_precision=True,
    exact_division=True,
    tried_on="NVIDIA H100, PoCL, Oclgrind",
)
NVIDIA = replace(
    DESKTOP,
    name="nvidia",
    local_memory_bytes=48 << 10,
    max_parameter_bytes=4096,
    integer_dot=True,
    compute_capability=80,
    stretch_items=256,
    tried_on="NVIDIA H200",
)
HOPPER = replace(NVIDIA, name="hopper", local_memory_bytes=200 << 10, compute_capability=90)
"""The driver reports 48 KiB of local memory, but builds and runs kernels with as much as the hardware has."""
INTEL = DeviceProfile(
    "intel",
    Rates(8e-6, 1e12, (Cache(3 << 20, 3e11),), 5e10),
    compute_units=6,
    fast_local_memory=True,
    accumulators=32,
    max_image_size=(16384, 16384),
    half_arithmetic=True,
    integer_dot=True,
)
MALI = DeviceProfile(
    "mali", Rates(2e-5, 4e11, (Cache(1 << 20, 1e11),), 2.5e10), compute_units=12, half_arithmetic=True, integer_dot=True
)
ADRENO = replace(MALI, name="adreno", compute_units=4, accumulators=32, max_image_size=(16384, 16384))
CPU = DeviceProfile(
    "cpu",
    Rates(1e-5, 1e11, (Cache(1 << 20, 1e11), Cache(16 << 20, 6e10)), 3e10),
    compute_units=4,
    is_cpu=True,
    vector_lanes=8,
    accumulators=96,
    max_allocation_bytes=8 << 30,
    double_precision=True,
    exact_division=True,
    tried_on="PoCL, Oclgrind",
)

PROFILES: Mapping[str, DeviceProfile] = {
    profile.name: profile for profile in (DESKTOP, NVIDIA, HOPPER, INTEL, MALI, ADRENO, CPU)
}
