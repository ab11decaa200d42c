"""Gathers the commands, and gives each error that they expect its message and exit status."""

import io
import warnings
from collections.abc import Sequence

import click

from sketchfuse.ir.errors import UserError
from sketchfuse.runtime import PackageError

from ..overrides.tuned import TuningWarning
from ..system.memory import tightest_limit
from . import ablating, building, explaining, listing, running, tuning, verifying
from .process import USER_AT_FAULT, notify


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="sketchfuse")
def sketchfuse() -> None:
    """Compile .onnx and .sf models into fused kernels for CPUs and OpenCL devices."""


for _command in (
    building.compile_command,
    building.import_command,
    running.run,
    running.bench,
    ablating.ablate_command,
    listing.devices_command,
    verifying.verify,
    explaining.explain,
    tuning.tune,
):
    sketchfuse.add_command(_command)


def run_command(arguments: Sequence[str] | None) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("always", TuningWarning)
        warnings.showwarning = lambda message, *place: notify(f"warning: {message}")
        try:
            return int(sketchfuse.main(arguments, "sketchfuse", standalone_mode=False) or 0)
        except click.Abort:
            raise KeyboardInterrupt from None
        except click.ClickException as error:
            error.show(usage := io.StringIO())
            notify(usage.getvalue().rstrip())
        except (UserError, PackageError, OSError) as error:
            notify(f"error: {error}")
            # A parser or a C compiler that is refused memory reports something else.
            if (limit := tightest_limit()) and limit.is_near() and limit.command not in str(error):
                notify(f"note: `{limit.command}` allows only {limit.bytes >> 20} MiB of memory, which may be the cause")
    return USER_AT_FAULT
