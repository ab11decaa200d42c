"""What a caller sees of a program, across its variants: tensors, the shapes it takes, and the manifest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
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


def ports(program: Program) -> tuple[list[Port], list[Port]]:
    variants = program.variants
    return _ports([each.inputs for each in variants], variants[0]), _ports(
        [each.outputs for each in variants], variants[0]
    )


def _ports(alternatives: Sequence[Mapping[str, TensorType]], first: Variant) -> list[Port]:
    lowest = {symbol: min(max(symbol.low, 1), symbol.high) for symbol in first.symbols}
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


def shapes_taken(variant: Variant) -> str:
    shapes = ", ".join(f"{name}{shape_text(tensor.shape)}" for name, tensor in variant.inputs.items())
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
        "metadata": dict(program.metadata),
        "variants": list(map(_variant_entry, program.variants)),
    }


def _port_entry(port: Port) -> dict[str, Any]:
    return {"name": port.name, "dtype": str(port.dtype), "shape": port.shape, "example_shape": port.example_shape}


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
    hosted = {
        "computed_symbols": ranges(symbol for symbol in outputs if symbol not in variant.given_symbols),
        "loops": sum(isinstance(statement, Repeat) for statement in statements),
    }
    return {
        "target": variant.target.name,
        "symbols": ranges(variant.given_symbols),
        **{key: entry for key, entry in hosted.items() if entry},
        "inputs": shapes(variant.inputs),
        "outputs": shapes(variant.outputs),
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
