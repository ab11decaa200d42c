"""Matches the arguments of a call to an ONNX model's inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import onnx

from sketchfuse.ir.errors import require
from sketchfuse.runtime.errors import listed

from .files import load_model, text
from .reader import model_inputs

Argument = TypeVar("Argument")


def input_names(model: Path | onnx.ModelProto) -> list[str]:
    graph = (load_model(model) if isinstance(model, Path) else model).graph
    return [text(declared.name) for declared in model_inputs(graph)]


def by_name(
    names: Sequence[str], positional: Sequence[Argument], keywords: Mapping[str, Argument]
) -> dict[str, Argument]:
    """As in a call of a Python function."""
    takes = f"the model takes {listed(names) or 'no inputs'}"
    require(len(positional) <= len(names), f"{takes}, but got {len(positional)} arguments")
    arguments = dict(zip(names, positional, strict=False))
    for name in keywords:
        require(name in names, f"there is no input {name!r}; {takes}")
        require(name not in arguments, f"input {name!r} is given twice")
    arguments |= keywords
    for name in names:
        require(name in arguments, f"input {name!r} is missing; {takes}")
    return arguments
