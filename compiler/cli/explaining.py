"""The command that shows what was fused, and why the rest was not."""

from pathlib import Path
from typing import Any

import click

from sketchfuse.codegen.emission import tile_listing
from sketchfuse.ir.errors import UserError

from ..driver import api, tensors
from ..overrides.plan_file import plan_text
from ..system.files import write_text
from ..system.wording import counted
from ..workbench.report import describe, generated_sources
from . import flags
from .process import notify
from .subject import compiled, graph_inputs, profiled
from .terminal import duration, progress_bar, say, say_json, say_table, size

_PROFILE_ROUNDS = 3


@click.command()
@click.argument("model", type=flags.PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--tiles", is_flag=True, help="Print each kernel's tile program too. JSON and the page always have it.")
@flags.written("--html", metavar="FILE", help="Write a page with the graph and the generated source.")
@flags.written("--plan", "plan_path", metavar="FILE", help="Write the plan, to edit for --fusion.")
@click.option("--profile", is_flag=True, help="Build the model and time each kernel. The page gains a roofline plot.")
@flags.inputs
@flags.loading
@flags.compiling
def explain(
    model: Path, as_json: bool, tiles: bool, html: Path | None, plan_path: Path | None, profile: bool, **given: Any
) -> None:
    """Show each sketch, and why each edge between two was not fused."""
    options, loading = flags.options_of(given), flags.load_options_of(given)
    if not profile and (given["input_files"] or not loading.is_default):
        raise UserError("--input, --threads and --device are for timing the kernels; add --profile")
    if profile:
        flags.warn_of_unkept_package(given)
    else:
        flags.warn_of_no_package(given, "without --profile, `explain`")
    has_several_variants = len(options.bindings) * len(options.targets) > 1
    options = options.first_target()
    with progress_bar() as progress:
        graphs = api.read_graphs(model, options, progress)
        # All are planned, since the weights that they share have a say in each one's schedules.
        plans = api.make_plans(graphs, options.targets, options, progress)
    requested = shown = graphs[api.first_asked_for(graphs, options)]
    measured = {}
    if profile:
        inputs = graph_inputs(given["input_files"], requested)
        shown = tensors.graph_that_runs(graphs, inputs) or requested
        with compiled(graphs, options, loading) as loaded:
            kernels = profiled(loaded, inputs, _PROFILE_ROUNDS)
        measured = {kernel["name"]: kernel["seconds"] for kernel in kernels}
    plan = plans[graphs.index(shown)]
    if shown is not requested:
        notify("This is the variant that takes these inputs.")
    elif has_several_variants:
        notify("These options make several variants; this is the first.")
    if shown is requested and requested is not graphs[0]:
        notify("This is the variant for the whole of each range. Small sizes have another; --dump-ir shows both.")
    if not profile:
        api.warn_of_unused_tuning([plan], options)
    report = describe(plan, measured)
    if plan_path:
        write_text(plan_path, plan_text(plan, options.settings))
        notify(f"Wrote {plan_path}.")
    if html:
        from ..workbench.page import render_page

        with progress_bar() as progress, options.loaded_plugins.blamed():
            progress("Generating source", 0, 1)
            write_text(html, render_page(report, generated_sources(plan)))
        notify(f"Wrote {html}.")
    if as_json:
        say_json(report)
        return
    if tiles:
        say(tile_listing(plan))
    if not html and (profile or not plan_path):
        _say_tables(report, profile)
    for stretch in report["stretches"]:
        say(f"The {len(stretch)} kernels from {stretch[0]} to {stretch[-1]} share one launch.")
    count, estimate = counted(len(report["sketches"]), "kernel"), duration(report["estimated_seconds"])
    workspace = size(report["workspace_bytes"])
    say(f"{count} for {report['target']}, estimated at {estimate}, with a workspace of {workspace}.")


def _say_tables(report: dict[str, Any], is_measured: bool) -> None:
    sketches = (
        (
            sketch["name"],
            ", ".join(sketch["nodes"]),
            " ".join(f"{key}={value}" for key, value in sketch["config"].items()),
            size(sketch["bytes"]),
            duration(sketch["estimated_seconds"]),
            *([duration(sketch["measured_seconds"])] if is_measured else []),
        )
        for sketch in report["sketches"]
    )
    say_table(
        ("Sketch", "Source nodes", "Config", ">Bytes", ">Estimate", *([">Measured"] if is_measured else [])), sketches
    )
    say("")
    if report["products"]:
        products = (
            (
                ", ".join(row["nodes"]),
                row["sketch"],
                "integers" if row["integers"] else "floats",
                row["micro_kernel"] or "",
                row["reason"],
            )
            for row in report["products"]
        )
        say_table(("Product", "Sketch", "Runs on", "Micro-kernel", "Reason"), products)
        say("")
    if report["unfused"]:
        edges = (
            (edge["tensor"], edge["producer"], edge["consumer"], edge["rule"], edge["reason"])
            for edge in report["unfused"]
        )
        say_table(("Not fused", "From", "To", "Rule", "Reason"), edges)
        say("")
