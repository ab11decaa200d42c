"""An ONNX model as a function that can be traced."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sketchfuse.ir.calling import is_number, one_or_all
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.ops.composites.terms import Term

from ..driver.reading import Source, read_block
from ..frontends.bindings import Bindings
from ..frontends.inlining import inline
from ..frontends.onnx.calling import by_name, input_names
from ..frontends.tracing import Number, Traced
from ..overrides.plugins import Plugins


@dataclass(frozen=True)
class ModelFunction:
    source: Source
    plugins: Plugins

    @property
    def name(self) -> str:
        return self.source.model.stem if isinstance(self.source.model, Path) else "model"

    @cached_property
    def input_names(self) -> list[str]:
        return input_names(self.source.model)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """The model's outputs in order, or its only one."""
        given = by_name(self.input_names, arguments, keywords)
        trace = next((argument.owner for argument in given.values() if isinstance(argument, Traced)), None)
        if trace is None:
            raise UserError(f"{self.name} takes its inputs as arrays")
        shapes = {name: trace.term(argument).shape for name, argument in given.items()}
        with self.plugins.blamed():
            graph = read_block(self.source, self.plugins, Bindings(shapes))
        operands = {}
        for declared in graph.inputs:
            argument = given[declared.name]
            is_untyped = is_number(argument) or isinstance(argument, Number)
            operands[declared.name] = trace.term(argument, declared.dtype.numpy if is_untyped else None).value
        results = inline(trace.builder, graph, operands, f"{trace.builder.unique(self.name)}.")
        return one_or_all([trace.array(Term(trace.builder, result)) for result in results])
