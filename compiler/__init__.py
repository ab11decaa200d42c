"""Turns models, functions and sketches into packages."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .driver.api import compile
    from .jitting.function import jit
    from .sketching import Context, FusionError, Sketch, Tensor, Workload

__all__ = ["Context", "FusionError", "Sketch", "Tensor", "Workload", "compile", "jit"]

_HOMES = {"compile": ".driver.api", "jit": ".jitting.function"}


def __getattr__(name: str) -> Any:
    # Imported on first use: the command starts within this package, and must answer Ctrl-C before NumPy loads.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, ".sketching"), __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
