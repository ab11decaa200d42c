"""From whatever a user has, on disk or in memory, to a graph. Each frontend is slow to import, so only one is."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.index import Dimension

from ..frontends.bindings import Bindings
from ..frontends.narrowing import narrowed
from ..frontends.pytorch import needing_pytorch
from ..overrides.plugins import Plugins
from ..passes.quantised.weights import quantize_weights
from .options import Options

if TYPE_CHECKING:
    from onnx import ModelProto

_KINDS = "a .onnx, .sf or .pt2 file, an onnx.ModelProto or its bytes, or a program from torch.export"


@dataclass(frozen=True)
class Source:
    """A model that is ready to be read for any sizes."""

    model: Path | ModelProto
    ranges: Mapping[str, Dimension] = field(default_factory=dict)
    """What an exported program says of its dimensions. They hold unless the user says otherwise."""

    @property
    def is_text(self) -> bool:
        return isinstance(self.model, Path) and self.model.suffix.lower() == ".sf"


def source_of(model: Any) -> Source:
    if isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model))
        if path.is_dir():
            raise UserError(f"{path} is a folder; give the model's .onnx or .sf file")
        if path.suffix.lower() != ".pt2":
            return Source(path)
        with needing_pytorch():
            from ..frontends.pytorch.exports import as_onnx, load_program
        return Source(*as_onnx(load_program(path)))
    if isinstance(model, bytes | bytearray | memoryview):
        from ..frontends.onnx.files import parse_model

        return Source(parse_model(bytes(model), "the model, given as bytes,"))
    if _is_instance(model, "onnx", "ModelProto"):
        return Source(model)
    if _is_instance(model, "torch.export", "ExportedProgram"):
        with needing_pytorch():
            from ..frontends.pytorch.exports import as_onnx
        return Source(*as_onnx(model))
    hint = ""
    if _is_instance(model, "torch.nn", "Module"):
        hint = '; export it with torch.export.export, or use torch.compile(module, backend="sketchfuse")'
    elif callable(model):
        hint = "; for a function, use jit(function).save(folder, *arguments)"
    raise UserError(f"a model is {_KINDS}, not {type(model).__name__}{hint}")


def read_source(source: Source, options: Options, bindings: Bindings) -> Graph:
    plugins = options.loaded_plugins
    if not source.is_text:
        if options.weights is not None:
            model = source.model if isinstance(source.model, Path) else "this model"
            raise UserError(f"--weights is for .sf files; {model} would hold its own weights")
        return as_asked(read_block(source, plugins, _with_ranges(source, bindings)), options)
    from ..frontends.sf import Library, read_sf

    library = Library(plugins.operators, lambda path, bindings: read_block(Source(path), plugins, bindings))
    weights = None if options.weights is None else Path(options.weights)
    assert isinstance(source.model, Path)
    with plugins.blamed():
        graph = narrowed(partial(read_sf, source.model, weights_path=weights, library=library), bindings)
    return as_asked(graph, options)


def as_asked(graph: Graph, options: Options) -> Graph:
    """With the changes of meaning that the options ask for. Every frontend's graph comes through here."""
    with options.loaded_plugins.blamed():
        graph = options.loaded_plugins.rewritten(graph)
    return quantize_weights(graph, options.quantize_weights) if options.quantize_weights else graph


def read_block(source: Source, plugins: Plugins, bindings: Bindings) -> Graph:
    """An ONNX model's graph, which may become a part of another."""
    from ..frontends.onnx import read_onnx
    from ..overrides.translations import vendor_operators

    with plugins.blamed():
        return read_onnx(source.model, bindings, vendor_operators(plugins.onnx_operators))


def _with_ranges(source: Source, bindings: Bindings) -> Bindings:
    if isinstance(source.model, Path) or not source.ranges:
        return bindings
    shaped = (declared for declared in source.model.graph.input if declared.name in bindings.shapes)
    settled = {extent.dim_param for declared in shaped for extent in declared.type.tensor_type.shape.dim}
    ranges = {name: size for name, size in source.ranges.items() if name not in settled}
    return replace(bindings, dimensions={**ranges, **bindings.dimensions})


def _is_instance(thing: object, module: str, name: str) -> bool:
    """Without importing the module: whoever has such a thing has done that."""
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))
