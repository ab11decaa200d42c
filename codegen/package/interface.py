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
from ..target import Target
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


def _passed(tensors: Mapping[str, TensorType], variant: Variant) -> dict[str, TensorType]:
    """Of a variant's inputs or outputs, the caller's."""
    return dict(list(tensors.items())[: len(tensors) - len(variant.state)])


def _state_inputs(variant: Variant) -> dict[str, TensorType]:
    passed = _passed(variant.inputs, variant)
    return {name: tensor for name, tensor in variant.inputs.items() if name not in passed}


def _ports(alternatives: Sequence[Mapping[str, TensorType]], first: Variant) -> list[Port]:
    """`alternatives` holds the inputs, or the outputs, of each variant."""
    sizes = _example_sizes(first)
    result = []
    for name, example in alternatives[0].items():
        types = [alternative[name] for alternative in alternatives]
        if any((type.dtype, type.rank) != (example.dtype, example.rank) for type in types):
            raise UserError(f"'{name}' changes its rank or type with the dimensions; compile a package for each size")
        shape = tuple(map(_shown_extent, zip(*(type.shape for type in types), strict=True)))
        example_shape = tuple(index.largest(index.substitute(extent, sizes)) for extent in example.shape)
        result.append(Port(name, example.dtype, shape, example_shape, max(type.largest_bytes for type in types)))
    return result


def _example_sizes(variant: Variant) -> dict[index.Symbol | index.Variable, int]:
    """The smallest that leave no tensor empty, except that the state is that of a new instance."""
    of_state = index.symbols(*(extent for tensor in _state_inputs(variant).values() for extent in tensor.shape))
    return {
        symbol: symbol.low if symbol in of_state else min(max(symbol.low, 1), symbol.high) for symbol in variant.symbols
    }


def _shown_extent(extents: Sequence[index.Dimension]) -> int | str:
    """An axis, given its extent in each variant: a number if that never varies."""
    texts = dict.fromkeys(map(str, extents))  # Symbols of one name differ if their ranges do.
    return extents[0] if isinstance(extents[0], int) and len(texts) == 1 else "|".join(texts)


def shapes_taken(variant: Variant, with_state: bool = False) -> str:
    inputs = variant.inputs if with_state else _passed(variant.inputs, variant)
    shapes = ", ".join(f"{name}{shape_text(tensor.shape)}" for name, tensor in inputs.items())
    ranges = ", ".join(f"{symbol.name} in {symbol.range_text}" for symbol in variant.given_symbols)
    return f"{shapes} with {ranges}" if ranges else shapes


def target_kind(target: Target) -> str:
    return "cpu" if isinstance(target, CpuTarget) else "opencl"


def workspace_bytes(program: Program) -> int:
    return max(variant.arena_bytes for variant in program.variants)


def manifest(program: Program, architecture: str) -> dict[str, Any]:
    """All of the manifest but its account of the package's files."""
    inputs, outputs = ports(program)
    return {
        "generator": GENERATOR,
        "format": FORMAT,
        "name": program.name,
        "target": target_kind(program.variants[0].target),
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
        return {symbol.name: _range_entry(symbol) for symbol in symbols}

    outputs = index.symbols(*(extent for tensor in variant.outputs.values() for extent in tensor.shape))
    statements = every_statement(variant.host.statements if variant.host else ())
    optional = {
        "computed_symbols": ranges(symbol for symbol in outputs if symbol not in variant.given_symbols),
        "loops": sum(isinstance(statement, Repeat) for statement in statements),
        "state": shapes(_state_inputs(variant)),
    }
    return {
        "target": variant.target.name,
        "symbols": ranges(variant.given_symbols),
        **{key: entry for key, entry in optional.items() if entry},
        "inputs": shapes(_passed(variant.inputs, variant)),
        "outputs": shapes(_passed(variant.outputs, variant)),
        "workspace_bytes": variant.arena_bytes,
        "prepared_bytes": sum(variant.prepared_bytes),
        "prepare": list(map(_kernel_entry, variant.prepare)),
        "kernels": list(map(_kernel_entry, variant.kernels)),
    }


def _range_entry(symbol: index.Symbol) -> list[int]:
    ends = [symbol.sizes[0], symbol.sizes[-1]]
    return [*ends, symbol.step] if symbol.step > 1 else ends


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
