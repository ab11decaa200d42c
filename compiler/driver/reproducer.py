"""One kernel as a model of its own, for a bug report."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from sketchfuse.codegen.step import Step
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.types import Array

from .tensors import write_arrays


def kernel_graph(step: Step) -> Graph:
    sketch = step.sketch
    inputs = tuple(value for value in sketch.inputs if not value.is_constant)
    metadata = {"nodes": ", ".join(step.origins), "target": step.job.target.name, "schedule": str(step.schedule)}
    return Graph(step.name, inputs, sketch.nodes, {value.name: value for value in sketch.outputs}, metadata)


def write_reproducer(step: Step, inputs: Mapping[str, Array] | None = None, path: Path | None = None) -> Path:
    """Write the `.sf` file, by default in a new temporary folder, with any weights and inputs beside it."""
    from ..frontends.sf import write_sf  # Slow to import, and seldom needed.

    path = path or Path(tempfile.mkdtemp(prefix="sketchfuse-"), "kernel.sf")
    write_sf(kernel_graph(step), path)
    if inputs is not None:
        write_arrays(path.with_suffix(".npz"), inputs)
    return path
