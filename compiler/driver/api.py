"""From a model's file to a package."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from sketchfuse.codegen.emission import tile_listing
from sketchfuse.codegen.package import check_destination, check_name
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.target import Target
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.printer import to_text

from ..frontends.bindings import Bindings
from ..frontends.narrowing import narrowed
from ..fusion.policies import POLICIES
from ..overrides.tuned import TuningWarning, tuned, unused_choices
from ..planning import Observer, plan_graph
from ..system.files import write_text
from ..system.limits import memory_blamed
from . import building, cache
from .options import Options, PathName

Progress: TypeAlias = Callable[[str, int, int], None]
"""Told the stage, how many of its steps are done, and how many it has."""


def silent(stage: str, done: int, total: int) -> None:
    pass


def compile(model: PathName, output: PathName, *, progress: Progress = silent, **options: Any) -> Path:
    """Compile a `.onnx` or `.sf` file into the package folder `output`, and return that folder.

    The options are those of `sketchfuse compile`, such as `target="opencl"`, `shapes={"x": (1, 3, 224, 224)}` or
    `dims={"batch": [1, 4], "tokens": range(1, 513)}`. Raises `UserError` if the model or an option is at fault.
    """
    chosen = Options(**options)
    check_name(chosen.name)
    check_destination(output)
    with memory_blamed():
        compile_graphs(read_graphs(model, chosen, progress), output, chosen, progress)
    return Path(output)


def read_graphs(model: PathName, options: Options, progress: Progress = silent) -> list[Graph]:
    """The model under each of the options' bindings."""
    progress("Reading the model", 0, 1)
    return [read_graph(model, options, bindings) for bindings in options.bindings]


def read_graph(model: PathName, options: Options, bindings: Bindings) -> Graph:
    # Each frontend is slow to import.
    path = Path(model)
    if path.is_dir():
        raise UserError(f"{path} is a folder; give the model's .onnx or .sf file")
    if path.suffix.lower() == ".sf":
        from ..frontends.sf import read_sf

        weights = None if options.weights is None else Path(options.weights)
        return narrowed(lambda plain: read_sf(path, plain, weights), bindings)
    if options.weights is not None:
        raise UserError(f"--weights is for .sf files; {path} would hold its own weights")
    from ..frontends.onnx import read_onnx

    return read_onnx(path, bindings)


def compile_graphs(graphs: Sequence[Graph], output: PathName, options: Options, progress: Progress = silent) -> None:
    """Write one package, with a variant for each graph on each of the options' targets."""
    write = partial(_write, graphs, options, progress)

    def write_for_cache(folder: Path) -> None:
        write(folder)
        progress("Filling the cache", 0, 1)

    # A plug-in or a C compiler can change through files that no key would cover.
    if options.no_cache or options.dump_ir or options.plugins or options.cc:
        write(output)
        return
    progress("Looking in the cache", 0, 1)
    settings = options.settings
    choices = settings.fusion.name, sorted(settings.disable), options.precision, options.fast_math, options.pack_at_load
    package = options.name, options.embed_weights, options.runner, options.host_architecture
    files = [] if options.fusion in POLICIES else [Path(options.fusion)]
    tuning = sorted(options.tuning_log.choices.items()) if options.tuning_log else []
    key = cache.fingerprint(graphs, (options.targets, choices, package, tuning), files)
    if cache.provide(key, output, write_for_cache):
        for pair in itertools.product(graphs, options.targets):
            settings.fitted_to(*pair)  # For its notices.
        warn_of_unused_tuning(
            (make_plan(*pair, options) for pair in itertools.product(graphs, options.targets)), options
        )


def _write(graphs: Sequence[Graph], options: Options, progress: Progress, output: PathName) -> None:
    pairs = list(itertools.product(graphs, options.targets))
    labels = [f" (variant {number} of {len(pairs)})" if len(pairs) > 1 else "" for number in range(1, len(pairs) + 1)]
    plans = []
    for number, ((graph, target), label) in enumerate(zip(pairs, labels, strict=True), 1):
        progress(f"Fusing{label}", 0, 1)
        plans.append(make_plan(graph, target, options, f"variant{number}" if label else ""))
    warn_of_unused_tuning(plans, options)
    building.build_package(plans, options, output, graphs[0].metadata, progress)


def make_plan(graph: Graph, target: Target, options: Options, dump_part: str = "") -> Plan:
    dumps = None if options.dump_ir is None else Path(options.dump_ir, dump_part)
    observe = None if dumps is None else _dumper(dumps)
    if observe:
        observe("input", graph)
    with options.loaded_plugins.blamed():
        settings, log = options.settings.fitted_to(graph, target), options.tuning_log
        plan = plan_graph(graph, target, tuned(settings, target, log.choices) if log else settings, observe)
    if dumps:
        write_text(dumps / "tiles.txt", tile_listing(plan))
    return plan


def warn_of_unused_tuning(plans: Iterable[Plan], options: Options) -> None:
    if options.tuning_log and options.tuning_log.choices:
        for line in unused_choices(options.tuning_log, plans, options.settings):
            warnings.warn(f"{options.tuning}: not applied: {line}", TuningWarning, stacklevel=2)


def _dumper(folder: Path) -> Observer:
    numbers = itertools.count()
    return lambda stage, graph: write_text(folder / f"{next(numbers):02}-{stage}.sf", to_text(graph))
