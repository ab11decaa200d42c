"""An ONNX model as a function that can be traced."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sketchfuse.ir.calling import one_or_all
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.ops.composites.terms import Term

from ..driver.options import Options
from ..driver.reading import Source, read_block
from ..frontends.bindings import Bindings
from ..frontends.inlining import inline
from ..frontends.onnx.calling import by_name, input_names
from ..frontends.tracing import Number, Traced


@dataclass(frozen=True)
class ModelFunction:
    source: Source
    options: Options

    @property
    def name(self) -> str:
        return self.source.model.stem if isinstance(self.source.model, Path) else "model"

    @cached_property
    def input_names(self) -> list[str]:
        return [name for name in input_names(self.source.model) if name not in self.options.constants]

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """The model's outputs in order, or its only one."""
        given = by_name(self.input_names, arguments, keywords)
        trace = next((argument.owner for argument in given.values() if isinstance(argument, Traced)), None)
        if trace is None:
            raise UserError(f"{self.name} takes its inputs as arrays")
        operands = {name: trace.term(argument).value for name, argument in given.items()}
        own, plugins = self.options.bindings[0], self.options.loaded_plugins
        bindings = Bindings.of_call(operands, own.data_bound)
        bindings = replace(bindings, constants={**bindings.constants, **own.constants}, outputs=own.outputs)
        graph = read_block(self.source, plugins, bindings)
        for declared in graph.inputs:
            if isinstance(number := given[declared.name], Number):
                operands[declared.name] = trace.term(number, declared.dtype.numpy).value
        results = inline(trace.builder, graph, operands, f"{trace.builder.unique(self.name)}.")
        return one_or_all([trace.array(Term(trace.builder, result)) for result in results])
