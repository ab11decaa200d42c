"""What schedules and the cost model know about the machine."""

from typing import TypeAlias

from .cpu import CpuTarget
from .device import DeviceProfile

Target: TypeAlias = CpuTarget | DeviceProfile
