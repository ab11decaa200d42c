"""Builds packages that run in this process only."""

import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from sketchfuse.codegen.opencl.profiles import NATIVE
from sketchfuse.ir.arguments import suggestion
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.runtime import Model, devices, load

from ..driver.api import compile_graphs
from ..driver.options import Options
from ..system.limits import memory_blamed

_LENDERS: weakref.WeakValueDictionary[object, Model] = weakref.WeakValueDictionary()
"""A live model for each placement. Pools that spin between calls would take the cores from each other."""


def options_for_here(given: Mapping[str, Any], threads: int | None, device: str | int | None) -> Options:
    known = [field.name for field in fields(Options)]
    for name in given.keys() - known:
        raise UserError(f"there is no option {name!r}{suggestion(name, (*known, 'threads', 'device'))}")
    if given.get("state"):
        raise UserError("state is for a package, which `compile` writes; a compiled function keeps nothing")
    target = given.get("target", "cpu")
    for name, placement, needed in (("threads", threads, "cpu"), ("device", device, "opencl")):
        if placement is not None and target != needed:
            raise UserError(f"{name} is for the target {needed}, but the target is {target}")
    is_open = target == "opencl" and device is None and devices()
    return Options(**{"device_profile": NATIVE, **given} if is_open else given)


def loaded(graphs: Sequence[Graph], options: Options, threads: int | None, device: str | int | None) -> Model:
    with tempfile.TemporaryDirectory(prefix="sketchfuse-") as folder, memory_blamed():
        package = Path(folder, "package")
        compile_graphs(graphs, package, options)
        placement = os.getpid(), options.target, threads, device
        if (lender := _LENDERS.get(placement)) is not None:
            return load(package, share=lender)
        model = _LENDERS[placement] = load(package, threads, device)
        return model
