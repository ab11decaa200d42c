"""Finds the user's own line among the frames of a stack."""

import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from sketchfuse.ir.errors import UserError, ValidationError


class TracingError(ValidationError):
    """Its message starts with the line that is at fault."""


def current_line() -> str:
    """Such as `rms_norm:12`. It names nodes, so it must not depend on where a file lies."""
    frames = traceback.walk_stack(sys._getframe())
    places = (f"{frame.f_code.co_name.strip('<>')}:{line}" for frame, line in frames if _is_the_users(frame))
    return next(places, "function")


@contextmanager
def blaming_the_line() -> Iterator[None]:
    try:
        yield
    except TracingError:
        raise
    except UserError as error:
        frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_the_users(frame)]
        if not frames:
            raise
        frame, line = frames[-1]
        file = frame.f_code.co_filename
        message = f"{file}:{line}: {error}\n  {linecache.getline(file, line, frame.f_globals).strip()}"
        raise TracingError(message.rstrip()).with_traceback(error.__traceback__) from None


def _is_the_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in ("sketchfuse", "numpy", "contextlib", "functools")
