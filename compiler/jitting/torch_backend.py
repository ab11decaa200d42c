"""`torch.compile(module, backend="sketchfuse")`. PyTorch finds `backend` by its entry point."""

from __future__ import annotations

import operator
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sketchfuse.ir import index
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.index import Dimension
from sketchfuse.runtime import Model, PackageError

from ..driver.loading import LoadOptions
from ..driver.reading import Source, as_asked, read_block
from ..frontends.bindings import Bindings
from ..frontends.inlining import inline
from ..frontends.pytorch import needing_pytorch
from .loading import loaded, options_for_here

with needing_pytorch():
    from ..frontends.pytorch import tensors, watching
    from ..frontends.pytorch.dynamo import DynamoGraph, Exported

MOST_PACKAGES = 16
"""For one graph with one set of parameters."""

GROWTH = 4
"""A package takes sizes up to this many times those that it first met, rounded up to a power of two."""
SMALLEST_BOUND = 16

FEW_CALLS = 3
"""A parameter that changes after no more calls than this has changed early."""
EARLY_CHANGES = 2
"""One that has done so this often is not worth packing, and becomes an input."""

_NOT_OPTIONS = ("shapes", "dims", "weights", "constants", "outputs")


def backend(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> _CompiledGraph:
    """`options` are those of `jit`. Compiling waits for the first call, since PyTorch cannot export while it traces."""
    if mode is not None:
        raise UserError(f"mode={mode!r} is for Inductor; sketchfuse takes options=, as in {{'fast_math': True}}")
    return _CompiledGraph(DynamoGraph(module), dict(options or {}))


@dataclass(frozen=True)
class _Package:
    model: Model | None
    """None for a graph of nothing but views."""
    numbers: Hashable
    """The Python numbers that are compiled in."""
    ranges: Sequence[range]
    """One for each dynamic size."""
    inputs: Sequence[tuple[str, int]]
    """The model's, each with the position of its argument."""
    changed: Sequence[int]
    """The positions of the arguments that the graph changes in place. Their new values are its last outputs."""


@dataclass
class _Instance:
    """One set of parameters. Modules of one class share a graph."""

    packed: Sequence[int]
    """The positions of the parameters that are compiled in."""
    watch: watching.Watch
    references: Sequence[Any]
    """Weak ones to those parameters, kept for their callbacks, which drop this instance."""
    packages: list[_Package] = field(default_factory=list)
    calls: int = 0


class _CompiledGraph:
    def __init__(self, graph: DynamoGraph, options: dict[str, Any]) -> None:
        if refused := options.keys() & _NOT_OPTIONS:
            raise UserError(f"{min(refused)} is no option here, since PyTorch supplies it")
        self._graph = graph
        self._loading = LoadOptions(options.pop("threads", None), options.pop("device", None))
        self._options = options_for_here(options, self._loading)
        self._exports: dict[Hashable, Exported] = {}
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._early_changes: Counter[int] = Counter()
        self._takes_ranges = True
        self._lock = threading.RLock()

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        with self._lock:
            package = self._package(self._instance(arguments), arguments)
        inputs = {name: tensors.to_numpy(arguments[position].detach()) for name, position in package.inputs}
        for position in package.changed:
            changed = inputs[next(name for name, at in package.inputs if at == position)]
            if sum(np.shares_memory(changed, other) for other in inputs.values()) > 1:
                raise UserError("this graph changes a tensor in place that shares memory with another; clone one")
        try:
            outputs = list(package.model.run(inputs).values()) if package.model else []
        except PackageError as error:
            raise UserError(str(error)) from None
        for position, array in zip(reversed(package.changed), reversed(outputs), strict=False):
            arguments[position].detach().copy_(tensors.from_numpy(array))
        return self._graph.results(arguments, outputs)

    def _instance(self, arguments: Sequence[Any]) -> _Instance:
        key = tuple([id(arguments[position]) for position in self._graph.parameters])
        if instance := self._instances.get(key):
            changed = instance.watch.changed([arguments[position] for position in instance.packed])
            if not changed:
                instance.calls += 1
                return instance
            self._drop(key, [instance.packed[place] for place in changed])
        steady = [position for position in self._graph.parameters if self._early_changes[position] < EARLY_CHANGES]
        can_watch = watching.watchable([arguments[position] for position in steady])
        packed = [position for position, is_watchable in zip(steady, can_watch, strict=True) if is_watchable]
        references = [
            weakref.ref(arguments[position], lambda _, position=position: self._drop(key, [position]))  # type: ignore[misc]
            for position in packed
        ]
        watch = watching.Watch([arguments[position] for position in packed])
        instance = self._instances[key] = _Instance(packed, watch, references, calls=1)
        return instance

    def _drop(self, key: tuple[int, ...], changed: Sequence[int]) -> None:
        instance = self._instances.pop(key, None)
        if instance and instance.calls <= FEW_CALLS:
            self._early_changes.update(changed)

    def _package(self, instance: _Instance, arguments: Sequence[Any]) -> _Package:
        numbers = repr(self._graph.numbers_in(arguments)) if self._graph.numbers else None
        sizes = [arguments[position].shape[axis] for position, axis in self._graph.dimensions.values()]
        for package in instance.packages:
            if package.numbers == numbers and all(map(operator.contains, package.ranges, sizes)):
                return package
        found = None
        if sizes and self._takes_ranges:
            try:
                found = self._build(instance, arguments, numbers, sizes, is_dynamic=True)
            except UserError as refusal:
                found = self._build(instance, arguments, numbers, sizes, is_dynamic=False)
                self._takes_ranges = False
                warnings.warn(f"sketchfuse compiles this graph again for each size: {refusal}", stacklevel=1)
        found = found or self._build(instance, arguments, numbers, sizes, is_dynamic=False)
        instance.packages[MOST_PACKAGES - 1 :] = []
        instance.packages.insert(0, found)
        return found

    def _build(
        self,
        instance: _Instance,
        arguments: Sequence[Any],
        numbers: Hashable,
        sizes: Sequence[int],
        *,
        is_dynamic: bool,
    ) -> _Package:
        key = numbers, None if is_dynamic else tuple(sizes)
        exported = self._exports.get(key) or self._graph.export(arguments, is_dynamic=is_dynamic)
        if exported is None:
            return _Package(None, numbers, [range(sys.maxsize)] * len(sizes), (), ())
        self._exports = {key: exported}
        names = dict(zip(self._graph.tensors, (declared.name for declared in exported.model.graph.input), strict=True))
        extents = {
            dimension: self._range(dimension, size, exported) if is_dynamic else size
            for dimension, size in zip(self._graph.dimensions, sizes, strict=True)
        }
        shapes = {name: [extents.get(extent, extent) for extent in self._graph.shape(at)] for at, name in names.items()}
        bindings = Bindings(shapes, data_bound=self._options.data_bound)
        graph = read_block(Source(exported.model), self._options.loaded_plugins, bindings)
        constants = {names[at]: arguments[at] for at in instance.packed if at not in exported.changed}
        graph = as_asked(_with_constants(graph, constants), self._options)
        threads = self._loading.threads or (tensors.threads() if self._options.target == "cpu" else None)
        return _Package(
            loaded([graph], self._options, replace(self._loading, threads=threads)),
            numbers,
            [range(index.bounds(extent)[0], index.largest(extent) + 1) for extent in extents.values()],
            [(name, position) for position, name in names.items() if name not in constants],
            exported.changed,
        )

    def _range(self, dimension: Any, size: int, exported: Exported) -> Dimension:
        position, axis = self._graph.dimensions[dimension]
        declared = exported.model.graph.input[self._graph.tensors.index(position)].type.tensor_type.shape.dim[axis]
        least, most = exported.bounds.get(declared.dim_param, (1, None))
        high = max(GROWTH << (size - 1).bit_length(), SMALLEST_BOUND)
        low, high = max(least, self._graph.least(dimension)), min(high, most or high)
        if not low <= size <= high:
            raise UserError(f"PyTorch's export holds only for sizes from {low} to {high}")
        return index.symbol(f"size{list(self._graph.dimensions).index(dimension)}", low, high)


def _with_constants(graph: Graph, parameters: Mapping[str, Any]) -> Graph:
    builder = Builder()
    operands = {
        value.name: builder.input(value.name, value.type) for value in graph.inputs if value.name not in parameters
    }
    operands |= {name: builder.constant(watching.copy_of(tensor), name=name) for name, tensor in parameters.items()}
    results = inline(builder, graph, operands, "")
    return builder.finish({f"output{position}": result for position, result in enumerate(results)}, graph.name)
