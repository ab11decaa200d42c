"""The command that measures other configs and fusion choices."""

import math
import platform
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.types import Array

from ..driver import api, tensors
from ..driver.loading import LoadOptions
from ..driver.options import Options
from ..overrides.tuning_log import Log, option_text, read_log
from ..system.wording import counted
from ..tuning import exchange
from ..tuning.search import Search
from ..tuning.session import Limits, Session
from . import flags
from .process import notify
from .subject import graph_inputs
from .terminal import duration, progress_bar, say, say_table

_BUDGET_SECONDS = 300
_EXPORTED_TRIALS = 8


@click.command()
@click.argument("model", type=flags.PATH)
@click.option("-o", "--output", required=True, type=flags.PATH, metavar="FILE", help="The log. Tuning resumes from it.")
@click.option("--budget", type=click.FloatRange(0), metavar="SECONDS", help=f"By default {_BUDGET_SECONDS}.")
@click.option("--trials", type=click.IntRange(0), metavar="N", help="Stop after this many trial packages.")
@click.option("--export", type=flags.PATH, metavar="DIR", help="Write trials for another machine to measure.")
@click.option("--import", "results", type=flags.PATH, metavar="FILE", help="Enter that machine's results.json.")
@click.option("--report", is_flag=True, help="Measure nothing; print each tried config's estimate and time.")
@flags.inputs
@flags.loading
@flags.compiling
def tune(
    model: Path,
    output: Path,
    budget: float | None,
    trials: int | None,
    export: Path | None,
    results: Path | None,
    report: bool,
    **given: Any,
) -> None:
    """Measure other configs and fusion choices, and write a log for --tuning."""
    options, loading, files = flags.options_of(given), flags.load_options_of(given), given["input_files"]
    is_local = not (export or results or report)
    _check_options(options, loading, is_local)
    if not (is_local or export) and (budget is not None or trials is not None or files):
        raise UserError("--budget, --trials and --input are for building trials, which --import and --report do not")
    if budget is not None and not math.isfinite(budget):
        raise UserError("--budget must be a number of seconds")
    if is_local or export:
        flags.warn_of_idle(given, ["no_cache"], "trials are never cached")
    else:
        flags.warn_of_no_package(given, "with --import or --report, `tune`")
    if is_local:
        flags.warn_of_unkept_package(given)
    # The log is read before anything is written, so that a file of another kind is never overwritten.
    log = _first_log(output, options, must_exist=report and not (export or results))

    def inputs(graph: Graph) -> Mapping[str, Array]:
        if files and tensors.takes(graph, arrays := graph_inputs(files, graph)):
            return arrays
        # A narrower variant need not take the files, but the one that was asked for must.
        if files and len(options.bindings) == 1 and graph is graphs[api.first_asked_for(graphs, options)]:
            raise UserError(f"--input: the model takes {tensors.summarised(tensors.example_of_graph(graph))}")
        return graph_inputs((), graph)

    default_trials = _EXPORTED_TRIALS if export else math.inf
    limits = Limits(_BUDGET_SECONDS if budget is None else budget, default_trials if trials is None else trials)
    with progress_bar() as progress, options.loaded_plugins.blamed():
        graphs = api.read_graphs(model, options, progress)
        session = Session(graphs, options, log, output, progress, notify)
        if is_local:
            session.tune(inputs, limits, loading)
        if results:
            notify(f"Read {counted(exchange.take_results(session, results), 'trial')}.")
        exported = exchange.export(session, inputs, limits, export) if export else 0
    for search in session.searches:
        if report:
            titles = ("Sketch", "Tried", ">Estimate", ">Measured", ">Of estimate", ">Of untuned", "Note")
            say_table(titles, _rows(session.log, search))
            say("")
        say(_verdict(session.log, search, is_remote=bool(export or results)))
    if export:
        say(
            f"Wrote {counted(exported, 'trial')}; on the target, run `python -m sketchfuse.runtime.measuring {export}`."
        )
    elif is_local or results:
        say(f"Wrote {output}; give it to --tuning.")


def _check_options(options: Options, loading: LoadOptions, is_local: bool) -> None:
    """`is_local` says that this machine measures the trials."""
    loading.check(options.target, "--")
    if not is_local and not loading.is_default:
        raise UserError(
            "--threads and --device are for measuring; give them to `python -m sketchfuse.runtime.measuring`"
        )
    if is_local and options.host_architecture not in (None, platform.machine()):
        raise UserError(
            f"--arch: this machine cannot run {options.host_architecture}; measure on one with --export DIR"
        )
    if options.dump_ir:
        raise UserError("--dump-ir is for one compilation; give it to `compile`, with --tuning")


def _first_log(path: Path, options: Options, must_exist: bool) -> Log:
    """What an earlier run left at the path, on top of the entries of --tuning."""
    is_resumed = path.is_file() and path.stat().st_size > 0
    log = read_log(path) if is_resumed or must_exist else Log()
    return replace(log, entries={**options.tuning_log.entries, **log.entries}) if options.tuning_log else log


def _verdict(log: Log, search: Search, is_remote: bool) -> str:
    adopted, confirmed = search.adopted(log), log.confirmed.get(search.space.identity)
    text = f"{search.space.title}: {counted(len(adopted), 'change')} kept"
    if adopted and confirmed and confirmed.measured:
        times = f"{duration(confirmed.measured)} against {duration(confirmed.untuned)} untuned"
        text += f", {times} ({confirmed.untuned / confirmed.measured:.2f}x)"
    if is_remote and (winners := search.winners(log)) and winners != adopted:
        return f"{text}. The next exported trials confirm {counted(len(winners), 'promising change')}."
    return f"{text}."


def _rows(log: Log, search: Search) -> Iterator[tuple[str, ...]]:
    sites = sorted(
        search.sites(log), key=lambda site: -max((attempt.untuned for attempt in log[site].tried), default=0)
    )
    for entry in (log[site] for site in sites):
        for number, attempt in enumerate(entry.tried):
            start = "" if number else entry.about, option_text(attempt.option)
            if attempt.failure:
                others = f" (with {counted(attempt.among - 1, 'other change')})" if attempt.among > 1 else ""
                yield *start, "", "", "", "", attempt.failure + others
            else:
                error = f"{attempt.measured / attempt.estimated:.2f}" if attempt.estimated else ""
                times = duration(attempt.estimated), duration(attempt.measured)
                yield *start, *times, error, f"{attempt.ratio:.2f}", "kept" if attempt.option == entry.chosen else ""
