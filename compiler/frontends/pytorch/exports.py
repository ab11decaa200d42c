"""From a `torch.export` program to ONNX."""

import contextlib
import io
import logging
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnxscript  # noqa: F401  The exporter needs it, and this says so sooner.
import torch

from sketchfuse.ir import index
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.index import Dimension

OPSET = 23
"""The first with Attention and RMSNormalization, which say more than their decompositions do."""

Bounds: TypeAlias = dict[str, tuple[int, int | None]]
"""The least and, if there is one, the greatest size of each named dimension."""


def load_program(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise UserError(f"{path} is not a .pt2 archive; save the program with torch.export.save")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    with refusing(f"PyTorch cannot load {path}"):
        return torch.export.load(path)


def as_onnx(program: Any) -> tuple[onnx.ModelProto, dict[str, Dimension]]:
    """The model, and a range for each of its dimensions that the program bounds."""
    model, bounds = translated(program)
    return model, {name: index.symbol(name, max(low, 1), high) for name, (low, high) in bounds.items() if high}


def translated(program: Any) -> tuple[onnx.ModelProto, Bounds]:
    with refusing("PyTorch cannot translate this program to ONNX"):
        # Its optimiser takes longer than all of our passes, and finds nothing that they do not.
        model = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False).model_proto
    named = {extent.dim_param for declared in model.graph.input for extent in declared.type.tensor_type.shape.dim}
    return model, {
        str(symbol): (int(limits.lower), int(limits.upper) if limits.upper.is_Integer else None)
        for symbol, limits in program.range_constraints.items()
        if str(symbol) in named
    }


@contextlib.contextmanager
def refusing(problem: str) -> Iterator[None]:
    """PyTorch fails with many kinds of exception, and prints advice on reporting them. The root cause says most."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "torch.export")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except UserError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        first_line = str(cause).strip().partition("\n")[0]
        raise UserError(f"{problem}: {first_line or type(cause).__name__}") from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
