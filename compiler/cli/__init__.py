"""The `sketchfuse` command. docs/cli.md describes it."""

import faulthandler
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from sketchfuse.ir.errors import UserError
from sketchfuse.runtime import PackageError

from ..tuning.applying import TuningWarning
from . import ablating, building, explaining, listing, running, tuning, verifying
from .terminal import notify

USER_AT_FAULT = 2
BUG = 70
INTERRUPTED = 130
_STANDARD_ERROR = 2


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


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if not faulthandler.is_enabled():
        faulthandler.enable(_STANDARD_ERROR)  # A crash in native code would otherwise leave nothing to report.
    with warnings.catch_warnings():
        warnings.simplefilter("always", TuningWarning)
        warnings.showwarning = lambda message, *place: notify(f"warning: {message}")
        sys.exit(_status(arguments))


def _status(arguments: Sequence[str] | None) -> int:
    try:
        return int(sketchfuse.main(arguments, "sketchfuse", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return USER_AT_FAULT
    except click.Abort:
        notify("Interrupted.")
        return INTERRUPTED
    except (UserError, PackageError, OSError) as error:
        notify(f"error: {error}")
        return USER_AT_FAULT
    except MemoryError:
        notify("error: out of memory; try smaller shapes")
        return USER_AT_FAULT
    except Exception:
        notify(f"{traceback.format_exc()}\nThis is a bug in sketchfuse. Please report it, with the text above.")
        return BUG
