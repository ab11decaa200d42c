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
from sketchfuse.runtime import Model, load

from ..driver.api import compile_graphs
from ..driver.loading import LoadOptions
from ..driver.options import Options
from ..system.limits import memory_blamed

_LENDERS: weakref.WeakValueDictionary[object, Model] = weakref.WeakValueDictionary()
"""A live model for each place to run, whose threads or queue the others share. Several pools would spin on one core."""


def options_for_here(given: Mapping[str, Any], loading: LoadOptions) -> Options:
    known = [field.name for field in fields(Options)]
    if unknown := given.keys() - known:
        name = min(unknown)
        raise UserError(f"there is no option {name!r}{suggestion(name, (*known, 'threads', 'device'))}")
    if given.get("state"):
        raise UserError("state is for a package, which `compile` writes; a compiled function keeps nothing")
    target = given.get("target", "cpu")
    loading.check(target)
    return Options(**{"device_profile": NATIVE, **given} if loading.takes_default_device(target) else given)


def loaded(graphs: Sequence[Graph], options: Options, loading: LoadOptions) -> Model:
    with tempfile.TemporaryDirectory(prefix="sketchfuse-") as folder, memory_blamed():
        package = Path(folder, "package")
        compile_graphs(graphs, package, options)
        place = os.getpid(), options.target, loading
        if (lender := _LENDERS.get(place)) is not None:
            return load(package, share=lender)
        model = _LENDERS[place] = loading.load(package)
        return model
