"""The command that lists what can be compiled for."""

from pathlib import Path

import click

from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.codegen.opencl.profiles import NATIVE, profile_text
from sketchfuse.codegen.target.device import PROFILES
from sketchfuse.ir.errors import UserError
from sketchfuse.runtime import devices
from sketchfuse.runtime.observing import hardware

from ..system.files import write_text
from . import flags
from .terminal import say, say_json, say_table, size

_ADVICE = "install your GPU's OpenCL driver, or PoCL with `apt-get install pocl-opencl-icd`"


@click.command("devices")
@click.option("--json", "as_json", is_flag=True, help="Print the OpenCL devices' properties as JSON.")
@click.option("--device", type=click.IntRange(0), metavar="N", help="Only this OpenCL device.")
@flags.written("-o", "--output", metavar="FILE", help="Write the device's profile, for --device-profile.")
def devices_command(as_json: bool, device: int | None, output: Path | None) -> None:
    """List this machine's CPU and OpenCL devices."""
    found = [entry for entry in devices() if device in (None, entry["index"])]
    if device is not None and not found:
        raise UserError(f"there is no OpenCL device {device}; `sketchfuse devices` lists them")
    if output:
        if len(found) != 1:
            raise UserError("choose a device with --device N" if found else f"there is no OpenCL device; {_ADVICE}")
        write_text(output, profile_text(found[0]))
    if as_json:
        say_json(found)
        return
    say(f"CPU: {hardware()}; --arch native is {cpu_target().name}\n")
    if found:
        keys = "index", "type", "name", "platform", "compute_units"
        rows = ((*(entry[key] for key in keys), size(entry["local_memory_bytes"])) for entry in found)
        say_table((">--device", "Type", "OpenCL device", "Platform", ">Units", ">Local memory"), rows)
    else:
        say(f"No OpenCL device: {_ADVICE}.")
    say("")
    profiles = [(name, profile.tried_on or "untried") for name, profile in PROFILES.items()]
    say_table(("--device-profile", "Has run on"), [*profiles, (NATIVE, "describes the device here")])
