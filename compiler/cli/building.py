"""The commands that write a package or a model."""

import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.types import shape_text
from sketchfuse.runtime.manifest import MANIFEST

from ..driver import api
from ..driver.reading import read_source, source_of
from ..driver.tensors import summarised
from ..system.wording import counted
from . import flags
from .process import notify
from .terminal import progress_bar, say, size


@click.command("compile")
@click.argument("model", type=flags.PATH)
@click.option("-o", "--output", required=True, type=flags.PATH, metavar="DIR", help="The package's folder.")
@flags.compiling
def compile_command(model: Path, output: Path, **given: Any) -> None:
    """Compile a model into a package."""
    start = time.perf_counter()
    starts: dict[str, float] = {}
    with progress_bar() as show:

        def progress(stage: str, done: int, total: int) -> None:
            starts.setdefault(stage, time.perf_counter())
            show(stage, done, total)

        api.compile(model, output, progress=progress, **flags.given_options(given))
    notify(_stage_times(starts, time.perf_counter()))
    manifest = json.loads((output / MANIFEST).read_bytes())
    say(f"Wrote {output} in {time.perf_counter() - start:.1f} s, with {size(manifest['weights']['bytes'])} of weights.")
    for variant in manifest["variants"]:
        shapes = summarised({name: shape_text(shape) for name, shape in variant["inputs"].items()}, separator="")
        kernels = counted(len(variant["kernels"]), "kernel")
        say(
            f"  {shapes or 'no inputs'} on {variant['target']}: {kernels}, workspace {size(variant['workspace_bytes'])}"
        )
    for entries, kind in _state_by_kind(manifest.get("state", [])):
        say(f"  {kind}: {summarised({entry['name']: shape_text(entry['shape']) for entry in entries}, separator='')}")


def _state_by_kind(entries: Sequence[Mapping[str, Any]]) -> Iterator[tuple[list[Mapping[str, Any]], str]]:
    for is_appended, kind in ((True, "state that runs append to"), (False, "state that runs replace")):
        if chosen := [entry for entry in entries if (entry["axis"] is not None) == is_appended]:
            yield chosen, kind


def _stage_times(starts: Mapping[str, float], end: float) -> str:
    spans = zip(starts, itertools.pairwise((*starts.values(), end)), strict=True)
    return ", ".join(f"{stage.lower()} {later - earlier:.1f} s" for stage, (earlier, later) in spans).capitalize() + "."


@click.command("import")
@click.argument("model", type=flags.PATH)
@click.option("-o", "--output", required=True, type=flags.PATH, metavar="MODEL.sf")
@flags.binding
def import_command(model: Path, output: Path, **given: Any) -> None:
    """Write a model as .sf text, with its weights beside it."""
    from ..frontends.sf import write_sf

    options = flags.options_of(given)
    if len(options.bindings) > 1:
        raise UserError("--dim: a .sf file is written for one size or one range of each dimension, not for a list")
    files = write_sf(read_source(source_of(model), options, options.bindings[0]), output)
    say(f"Wrote {' and '.join(map(str, files))}.")
