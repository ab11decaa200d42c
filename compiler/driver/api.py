"""From a model's file to a package."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from sketchfuse.codegen.emission import tile_listing
from sketchfuse.codegen.package import check_destination, check_name
from sketchfuse.codegen.plan.forms import Forms
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.plan.sharing import affordable, common_forms, keeps_to
from sketchfuse.codegen.target import Target
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.printer import to_text

from ..frontends.state import with_state
from ..overrides.tuned import TuningWarning, tuned, unused_choices
from ..planning import Observer, Settings, make_scheduler, plan_graph, run_passes
from ..system.files import write_text
from ..system.limits import memory_blamed
from . import building, cache
from .narrower import is_part_of_a_range, narrower_sizes
from .options import Options, PathName
from .reading import read_source, source_of

Progress: TypeAlias = Callable[[str, int, int], None]
"""Told the stage, how many of its steps are done, and how many it has."""


def silent(stage: str, done: int, total: int) -> None:
    pass


def compile(model: object, output: PathName, *, progress: Progress = silent, **options: Any) -> Path:
    """Compile a model into the package folder `output`, and return that folder.

    The model is a `.onnx`, `.sf` or `.pt2` file, an `onnx.ModelProto` or its bytes, or a program from `torch.export`.
    The options are those of `sketchfuse compile`, such as `target="opencl"`, `shapes={"x": (1, 3, 224, 224)}` or
    `dims={"batch": [1, 4], "tokens": range(1, 513)}`. Raises `UserError` if the model or an option is at fault.
    """
    chosen = Options(**options)
    if not isinstance(output, str | os.PathLike):
        raise UserError(f"the output is the path of a folder, not {type(output).__name__}")
    check_name(chosen.name)
    check_destination(output)
    with memory_blamed():
        compile_graphs(read_graphs(model, chosen, progress), output, chosen, progress)
    return Path(output)


def read_graphs(model: object, options: Options, progress: Progress = silent) -> list[Graph]:
    """The model under each of the options' bindings. Any narrower variants come before those."""
    progress("Reading the model", 0, 1)
    patterns, source = options.state_patterns, source_of(model)
    graphs = with_state([read_source(source, options, bindings) for bindings in options.bindings], patterns)
    # A plan names the components of the variant that was asked for, and a narrower one may have others.
    if not options.plan_file and (sizes := narrower_sizes(graphs[0])):
        # Nobody asked for these, so a model that is refused at such sizes goes without them.
        with suppress(UserError):
            narrower = replace(options, dims={**options.dims, **sizes})
            extra = [read_source(source, options, bindings) for bindings in narrower.bindings]
            if all(_can_share_a_package(graph, graphs[0]) for graph in extra):
                return with_state([*extra, *graphs], patterns)
    return graphs


def _can_share_a_package(narrower: Graph, requested: Graph) -> bool:
    """Whether their outputs have the same ranks. Raises `UserError` if the passes refuse the narrower graph.

    Only the passes find a constant index that is out of range at these sizes. They run again when the graph is planned,
    which is too late to leave it out.
    """
    return _output_ranks(run_passes(narrower, Settings())) == _output_ranks(requested)


def _output_ranks(graph: Graph) -> dict[str, int]:
    return {name: value.rank for name, value in graph.outputs.items()}


def first_asked_for(graphs: Sequence[Graph], options: Options) -> int:
    """The position, among those of `read_graphs`, of the graph for the options' first bindings."""
    return len(graphs) - len(options.bindings)


def compile_graphs(graphs: Sequence[Graph], output: PathName, options: Options, progress: Progress = silent) -> None:
    """Write one package, with a variant for each graph on each of the options' targets."""
    write = partial(_write, graphs, options, progress)

    def write_for_cache(folder: Path) -> None:
        write(folder)
        progress("Filling the cache", 0, 1)

    if not _is_cacheable(graphs, options):
        write(output)
        return
    progress("Looking in the cache", 0, 1)
    if cache.provide(_cache_key(graphs, options), output, write_for_cache):
        # A hit plans nothing, so it has to ask for the warnings that planning would have given.
        for graph, target in itertools.product(graphs, options.targets):
            options.settings.fitted_to(graph, target)
        if options.tuning_log:
            warn_of_unused_tuning(make_plans(graphs, options.targets, options), options)


def _is_cacheable(graphs: Sequence[Graph], options: Options) -> bool:
    # These can change through files that no key would cover. A plug-in's operators and rewrites are in the graphs.
    is_covered = not (options.loaded_plugins.steers or options.cc) and all(map(cache.is_covered, graphs))
    return is_covered and not (options.no_cache or options.dump_ir)


def _cache_key(graphs: Sequence[Graph], options: Options) -> str:
    settings = options.settings
    choices = settings.fusion.name, sorted(settings.disable), options.precision, options.fast_math, options.pack_at_load
    package = options.name, options.embed_weights, options.runner, options.host_architecture
    plan_files = [options.plan_file] if options.plan_file else []
    tuning = sorted(options.tuning_log.choices.items()) if options.tuning_log else []
    return cache.fingerprint(graphs, (options.targets, choices, package, tuning, graphs[0].state), plan_files)


def _write(graphs: Sequence[Graph], options: Options, progress: Progress, output: PathName) -> None:
    plans = make_plans(graphs, options.targets, options, progress)
    warn_of_unused_tuning(plans, options)
    building.build_package(plans, options, output, graphs[0].metadata, progress)


def make_plans(
    graphs: Sequence[Graph], targets: Sequence[Target], options: Options, progress: Progress = silent
) -> list[Plan]:
    """For each graph on each target. Those for one target agree on the forms of their weights."""
    pairs = list(itertools.product(graphs, targets))
    parts = [f"variant{number}" if len(pairs) > 1 else "" for number in range(1, len(pairs) + 1)]
    plans = []
    for number, (pair, part) in enumerate(zip(pairs, parts, strict=True), 1):
        progress(f"Fusing (variant {number} of {len(pairs)})" if part else "Fusing", 0, 1)
        plans.append(make_plan(*pair, options, part))
    for first, target in enumerate(targets if len(graphs) > 1 else ()):
        progress("Sharing weights", first, len(targets))
        numbers = range(first, len(plans), len(targets))
        shared = _shared_forms(graphs, [plans[number] for number in numbers], target, options)
        for number, graph, forms in zip(numbers, graphs, shared, strict=True):
            if not keeps_to(plans[number], forms):
                plans[number] = make_plan(graph, target, options, parts[number], forms)
    return plans


def _shared_forms(graphs: Sequence[Graph], plans: Sequence[Plan], target: Target, options: Options) -> list[Forms]:
    """For each graph's plan on one target, the forms of weights that it must keep to.

    A variant for the small end of a range exists because other forms suit those sizes. So it has no say in the common
    ones, and takes only those that cost it little.
    """
    variants = [(plan, is_part_of_a_range(graph, graphs)) for graph, plan in zip(graphs, plans, strict=True)]
    with options.loaded_plugins.blamed():
        scheduler = make_scheduler(target, options.settings)
        common = common_forms([plan for plan, is_small_end in variants if not is_small_end], scheduler)
        return [affordable(plan, common, scheduler) if is_small_end else common for plan, is_small_end in variants]


def make_plan(graph: Graph, target: Target, options: Options, dump_part: str = "", forms: Forms | None = None) -> Plan:
    dumps = None if options.dump_ir is None else Path(options.dump_ir, dump_part)
    observe = None if dumps is None else _dumper(dumps)
    if observe:
        observe("input", graph)
    with options.loaded_plugins.blamed():
        settings, log = replace(options.settings.fitted_to(graph, target), forms=forms or {}), options.tuning_log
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
