"""Turns models and sketches into packages."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .driver.api import compile
    from .sketching import Context, FusionError, Sketch, Tensor, Workload

__all__ = ["Context", "FusionError", "Sketch", "Tensor", "Workload", "compile"]


def __getattr__(name: str) -> Any:
    # Imported on first use: the command starts within this package, and must answer Ctrl-C before NumPy loads.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".driver.api" if name == "compile" else ".sketching", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
