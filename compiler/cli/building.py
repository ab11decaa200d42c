"""The commands that write a package or a model."""

import json
import time
from pathlib import Path
from typing import Any

import click

from sketchfuse.ir.errors import UserError
from sketchfuse.runtime.manifest import MANIFEST

from ..driver import api
from . import flags
from .terminal import counted, progress_bar, say, size


@click.command("compile")
@click.argument("model", type=flags.PATH)
@click.option("-o", "--output", required=True, type=flags.PATH, metavar="DIR", help="The package's folder.")
@flags.compiling
def compile_command(model: Path, output: Path, **given: Any) -> None:
    """Compile a model into a package."""
    start = time.perf_counter()
    with progress_bar() as progress:
        api.compile(model, output, progress=progress, **flags.given_options(given))
    manifest = json.loads((output / MANIFEST).read_bytes())
    say(f"Wrote {output} in {time.perf_counter() - start:.1f} s, with {size(manifest['weights']['bytes'])} of weights.")
    for variant in manifest["variants"]:
        shapes = ", ".join(f"{name}[{', '.join(map(str, shape))}]" for name, shape in variant["inputs"].items())
        kernels = counted(len(variant["kernels"]), "kernel")
        say(
            f"  {shapes or 'no inputs'} on {variant['target']}: {kernels}, workspace {size(variant['workspace_bytes'])}"
        )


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
    files = write_sf(api.read_graph(model, options, options.bindings[0]), output)
    say(f"Wrote {' and '.join(map(str, files))}.")
