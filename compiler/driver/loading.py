"""Where a package runs, for the tools that compile one and load it at once."""

from dataclasses import dataclass
from pathlib import Path

from sketchfuse.ir.errors import UserError
from sketchfuse.runtime import Model, devices, load


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load`."""

    threads: int | None = None
    device: str | int | None = None

    @property
    def is_default(self) -> bool:
        return self.threads is None and self.device is None

    def check(self, target: str, prefix: str = "") -> None:
        """Refuses the option that belongs to the other target. `prefix` starts its name in the message."""
        for name, given, needed in (("threads", self.threads, "cpu"), ("device", self.device, "opencl")):
            if given is not None and target != needed:
                raise UserError(f"{prefix}{name} is for the target {needed}, but the target is {target}")

    def takes_default_device(self, target: str) -> bool:
        """Whether a package for this target would run on the device that the profile `native` describes."""
        return target == "opencl" and self.device is None and bool(devices())

    def load(self, package: Path | bytes, id: str | None = None) -> Model:
        return load(package, self.threads, self.device, id=id)
