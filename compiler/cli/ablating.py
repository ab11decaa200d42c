"""The command that times models under variants of the options."""

import shlex
from pathlib import Path
from typing import Any

import click

from sketchfuse.ir.errors import UserError

from ..workbench.ablation import Row, ablate, write_csv
from . import flags
from .process import notify
from .terminal import duration, progress_bar, say_table, size


@click.command(add_help_option=False)
@flags.compiling
def _variant(**given: Any) -> None:
    """Only parses a variant's options."""


def variant_options(common: dict[str, Any], text: str) -> dict[str, Any]:
    """The options that a variant's text gives, on top of the common ones."""
    try:
        own = flags.given_options(_variant.make_context("--variant", shlex.split(text)).params)
    except (ValueError, click.UsageError) as error:
        reason = error.format_message() if isinstance(error, click.UsageError) else error
        raise UserError(f"--variant {text!r} must be options of `compile`: {reason}") from error
    lists = {key: (*common.get(key, ()), *own.get(key, ())) for key in ("disable", "plugins")}
    tables = {key: common.get(key, {}) | own.get(key, {}) for key in ("shapes", "dims")}
    return common | own | lists | tables


@click.command("ablate")
@click.argument("models", nargs=-1, required=True, type=flags.PATH)
@click.option(
    "--variant",
    "variants",
    multiple=True,
    default=("--fusion acl", "--fusion none"),
    metavar="OPTIONS",
    help="Options to try on top of the others, in quotes. By default '--fusion acl' and '--fusion none'.",
)
@flags.written("-o", "--output", metavar="TABLE.csv", help="Write every figure there.")
@flags.written("--samples", metavar="CALLS.csv", help="Write the time of every call there.")
@flags.rounds
@flags.loading
@flags.compiling
def ablate_command(
    models: tuple[Path, ...],
    variants: tuple[str, ...],
    output: Path | None,
    samples: Path | None,
    rounds: int,
    **given: Any,
) -> None:
    """Time models under variants of the options."""
    if output and samples and output.resolve() == samples.resolve():
        raise UserError("--output and --samples need different files")
    common = flags.given_options(given)
    chosen = {text or "baseline": variant_options(common, text) for text in ("", *variants)}
    options = {name: flags.options_of(fields) for name, fields in chosen.items()}
    flags.warn_of_unkept_package({name: True for fields in chosen.values() for name in fields})
    if any(len(variant.bindings) > 1 for variant in options.values()):
        notify("warning: of a list of sizes in --dim, only the first is timed; give each size its own --variant")
    dumps = [variant.dump_ir for variant in options.values() if variant.dump_ir] * len(models)
    if len(set(dumps)) < len(dumps):
        notify("warning: each compilation writes over the last one's --dump-ir; give each --variant its own folder")
    rows: list[Row] = []
    calls: list[Row] = []
    with progress_bar() as progress:
        for model in models:
            ablation = ablate(model, options, rounds, progress, given["threads"], given["device"])
            rows += ablation.rows
            calls += ablation.samples
            if ablation.warning:
                notify(ablation.warning)
            for path, table in ((output, rows), (samples, calls)):
                if path:
                    write_csv(path, table)
    cells = (
        (
            row["model"],
            row["variant"],
            row["kernels"],
            size(row["workspace_bytes"]),
            duration(row["median_ms"] / 1e3),
            duration((row["upper_quartile_ms"] - row["lower_quartile_ms"]) / 1e3),
            f"{row['relative_time']:.2f}",
            f"{row['relative_time_low']:.2f} to {row['relative_time_high']:.2f}" if rounds > 1 else "",
        )
        for row in rows
    )
    say_table(("Model", "Variant", ">Kernels", ">Workspace", ">Median", ">Spread", ">Relative", ">95% interval"), cells)
