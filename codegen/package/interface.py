"""What a caller sees of a program, across its variants: tensors, the shapes it takes, and the manifest."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sketchfuse.ir import index
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.host import Repeat, every_statement
from sketchfuse.ir.types import DType, TensorType, shape_text
from sketchfuse.runtime.manifest import FORMAT, GENERATOR

from ..program import Kernel, Program, Variant
from ..target.cpu import CpuTarget


@dataclass(frozen=True)
class Port:
    """An input or output."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    """Text where the extent varies."""
    example_shape: tuple[int, ...]
    largest_bytes: int


@dataclass(frozen=True)
class KeptTensor:
    """A tensor of the state."""

    input: Port
    output: Port
    axis: int | None
    first_shape: tuple[int | None, ...]
    """In a new instance. None for an extent that the first run's inputs give."""
    largest_shape: tuple[int, ...]


def ports(program: Program) -> tuple[list[Port], list[Port]]:
    """The inputs and outputs that a caller passes."""
    first, (inputs, outputs) = program.variants[0], _all_ports(program)
    return inputs[: len(inputs) - len(first.state)], outputs[: len(outputs) - len(first.state)]


def kept_tensors(program: Program) -> list[KeptTensor]:
    inputs, outputs = _all_ports(program)
    kept = []
    for state in program.variants[0].state:
        before, after = inputs[state.input], outputs[state.output]
        read = [variant.inputs[before.name].shape for variant in program.variants]
        written = [variant.outputs[after.name].shape for variant in program.variants]
        smallest = tuple(min(index.bounds(extent)[0] for extent in extents) for extents in zip(*read, strict=True))
        largest = tuple(max(map(index.largest, extents)) for extents in zip(*read, *written, strict=True))
        first = tuple(
            least if isinstance(extent, int) or least == 0 or axis == state.axis else None
            for axis, (extent, least) in enumerate(zip(before.shape, smallest, strict=True))
        )
        before = replace(before, example_shape=smallest, largest_bytes=math.prod(largest) * before.dtype.size)
        kept.append(KeptTensor(before, after, state.axis, first, largest))
    return kept


def _all_ports(program: Program) -> tuple[list[Port], list[Port]]:
    variants = program.variants
    inputs, outputs = [variant.inputs for variant in variants], [variant.outputs for variant in variants]
    return _ports(inputs, variants[0]), _ports(outputs, variants[0])


def _split(tensors: Mapping[str, TensorType], variant: Variant) -> tuple[dict[str, TensorType], dict[str, TensorType]]:
    """The caller's, and the state's."""
    items, count = list(tensors.items()), len(tensors) - len(variant.state)
    return dict(items[:count]), dict(items[count:])


def _ports(alternatives: Sequence[Mapping[str, TensorType]], first: Variant) -> list[Port]:
    lowest = {symbol: min(max(symbol.low, 1), symbol.high) for symbol in first.symbols}
    # Examples must suit a new instance, whose state is at its smallest.
    kept = index.symbols(*(extent for tensor in _split(first.inputs, first)[1].values() for extent in tensor.shape))
    lowest |= {symbol: symbol.low for symbol in kept}
    result = []
    for name, example in alternatives[0].items():
        types = [alternative[name] for alternative in alternatives]
        if any((each.dtype, each.rank) != (example.dtype, example.rank) for each in types):
            raise UserError(f"'{name}' changes its rank or type with the dimensions; compile a package for each size")
        choices = [list(dict.fromkeys(extents)) for extents in zip(*(each.shape for each in types), strict=True)]
        shape = tuple(
            extents[0] if len(extents) == 1 and isinstance(extents[0], int) else "|".join(map(str, extents))
            for extents in choices
        )
        example_shape = tuple(index.largest(index.substitute(extent, {**lowest})) for extent in example.shape)  # type: ignore[dict-item]
        result.append(Port(name, example.dtype, shape, example_shape, max(each.largest_bytes for each in types)))
    return result


def shapes_taken(variant: Variant, with_state: bool = False) -> str:
    inputs = variant.inputs if with_state else _split(variant.inputs, variant)[0]
    shapes = ", ".join(f"{name}{shape_text(tensor.shape)}" for name, tensor in inputs.items())
    ranges = ", ".join(f"{symbol.name} in {symbol.range_text}" for symbol in variant.given_symbols)
    return f"{shapes} with {ranges}" if ranges else shapes


def target_kind(program: Program) -> str:
    return "cpu" if isinstance(program.variants[0].target, CpuTarget) else "opencl"


def workspace_bytes(program: Program) -> int:
    return max(variant.arena_bytes for variant in program.variants)


def manifest(program: Program, architecture: str) -> dict[str, Any]:
    """All of the manifest but its account of the package's files."""
    inputs, outputs = ports(program)
    return {
        "generator": GENERATOR,
        "format": FORMAT,
        "name": program.name,
        "target": target_kind(program),
        "architecture": architecture,
        "inputs": list(map(_port_entry, inputs)),
        "outputs": list(map(_port_entry, outputs)),
        **({"state": state} if (state := list(map(_state_entry, kept_tensors(program)))) else {}),
        "metadata": dict(program.metadata),
        "variants": list(map(_variant_entry, program.variants)),
    }


def _port_entry(port: Port) -> dict[str, Any]:
    return {"name": port.name, "dtype": str(port.dtype), "shape": port.shape, "example_shape": port.example_shape}


def _state_entry(kept: KeptTensor) -> dict[str, Any]:
    return {**_port_entry(kept.input), "output": kept.output.name, "axis": kept.axis}


def _variant_entry(variant: Variant) -> dict[str, Any]:
    def shapes(tensors: Mapping[str, TensorType]) -> dict[str, list[int | str]]:
        return {
            name: [extent if isinstance(extent, int) else str(extent) for extent in tensor.shape]
            for name, tensor in tensors.items()
        }

    def ranges(symbols: Iterable[index.Symbol]) -> dict[str, list[int]]:
        return {each.name: [each.sizes[0], each.sizes[-1], *[each.step] * (each.step > 1)] for each in symbols}

    outputs = index.symbols(*(extent for tensor in variant.outputs.values() for extent in tensor.shape))
    statements = every_statement(variant.host.statements if variant.host else ())
    optional = {
        "computed_symbols": ranges(symbol for symbol in outputs if symbol not in variant.given_symbols),
        "loops": sum(isinstance(statement, Repeat) for statement in statements),
        "state": shapes(_split(variant.inputs, variant)[1]),
    }
    return {
        "target": variant.target.name,
        "symbols": ranges(variant.given_symbols),
        **{key: entry for key, entry in optional.items() if entry},
        "inputs": shapes(_split(variant.inputs, variant)[0]),
        "outputs": shapes(_split(variant.outputs, variant)[0]),
        "workspace_bytes": variant.arena_bytes,
        "prepared_bytes": sum(variant.prepared_bytes),
        "prepare": list(map(_kernel_entry, variant.prepare)),
        "kernels": list(map(_kernel_entry, variant.kernels)),
    }


def _kernel_entry(kernel: Kernel) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "nodes": kernel.nodes,
        "schedule": kernel.schedule,
        "launches": len(kernel.launches),
        "flops": kernel.flops,
        "bytes": kernel.bytes,
        "estimated_seconds": kernel.estimated_seconds,
    }
