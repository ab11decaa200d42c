"""Runs a plan's own kernels, and reads back every tensor that they store."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.program import ALIGNMENT, Argument, Kernel, Program, Space, Variant
from sketchfuse.codegen.view import Storage, View
from sketchfuse.ir import index
from sketchfuse.ir.graph import Value
from sketchfuse.ir.interpreter import Sizes, sizes_of_symbols
from sketchfuse.ir.types import Array, DType, TensorType

from ..driver.building import build
from ..driver.loading import LoadOptions
from ..driver.options import Options


def stored_tensors(
    plan: Plan, options: Options, inputs: Mapping[str, Array], loading: LoadOptions
) -> dict[Value, Array]:
    """The kernels run over an arena that reuses nothing, and is returned as one more output."""
    offsets, arena_bytes = {}, 0
    for storage in plan.arena:
        offsets[storage] = arena_bytes
        arena_bytes += index.round_up(storage.bytes, ALIGNMENT)
    probe = _returning_its_arena(build(replace(plan, arena=offsets), options), arena_bytes)
    with TemporaryDirectory() as folder:
        write_package(Program(options.name, {}, (probe,)), Path(folder, "probe"), options.cc)
        with loading.load(Path(folder, "probe")) as model:
            *results, arena = model.run(inputs).values()
    given = [np.ascontiguousarray(inputs[value.name]) for value in plan.graph.inputs]
    callers: Mapping[Space, Sequence[Array]] = {Space.INPUT: given, Space.OUTPUT: results}

    def bytes_of(storage: Storage) -> Array:
        if storage in offsets:
            return np.asarray(arena[offsets[storage] :])
        return callers[storage.space][storage.number].reshape(-1).view(np.uint8)

    sizes = sizes_of_symbols(plan.graph, inputs)
    return {
        value: _read(bytes_of(view.storage), value, view, sizes)
        for value, view in plan.views.items()
        if view.storage in offsets or view.storage.space in callers
    }


def _returning_its_arena(variant: Variant, arena_bytes: int) -> Variant:
    def moved(argument: Argument) -> Argument:
        is_arena = argument.space is Space.ARENA
        return replace(argument, space=Space.OUTPUT, number=len(variant.outputs)) if is_arena else argument

    def exposed(kernel: Kernel) -> Kernel:
        launches: Any = [replace(launch, arguments=tuple(map(moved, launch.arguments))) for launch in kernel.launches]
        return replace(kernel, launches=tuple(launches))

    name = "_".join(("arena", *variant.outputs))  # Longer than any output's, and so none of them.
    outputs = {**variant.outputs, name: TensorType(DType.U8, (arena_bytes + ALIGNMENT,))}
    return replace(variant, outputs=outputs, kernels=tuple(map(exposed, variant.kernels)), arena_bytes=0)


def _read(memory: Array, value: Value, view: View, sizes: Sizes) -> Array:
    def number(extent: index.Index) -> int:
        return index.largest(index.substitute(extent, sizes))

    width = view.dtype.size
    shape, strides = list(map(number, value.shape)), [number(stride) * width for stride in view.strides]
    array: Array = np.ndarray(shape, view.dtype.numpy, memory.data, number(view.offset) * width, strides)
    return array.astype(value.dtype.numpy, copy=False)
