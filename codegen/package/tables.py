"""Generates the C definition of `tables`, which runtime/c/tables.h declares and the runtime interprets."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from sketchfuse.ir import index
from sketchfuse.ir.graph import DefiningAxis, defining_axes
from sketchfuse.ir.index import Dimension

from ..program import Argument, CpuLaunch, OpenClLaunch, OpenClSource, Program, Space, Variant
from ..target.features import required_features
from .host import host_function
from .interface import KeptTensor, Port, kept_tensors, ports, shapes_taken, target_kind, workspace_bytes
from .spelling import c_size, c_string
from .weights import WeightsFile

Key = TypeVar("Key", bound=Hashable)

_SET_BY_HOST = DefiningAxis(input=0, axis=0, factor=0, constant=0)


def embedded_weights_symbol(name: str) -> str:
    return f"{name}__embedded_weights"


def _braces(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _array(element: str, items: Iterable[object]) -> str:
    listed = ",\n".join(map(str, items))
    return f"(const {element}[]){{{listed}}}" if listed else "0"


def _counted(element: str, items: Iterable[object]) -> str:
    """Two fields: a count, and the array."""
    listed = list(items)
    return f"{len(listed)}, {_array(element, listed)}"


def _number(numbers: dict[Key, int], key: Key) -> int:
    """A key that is new gets the next number."""
    return numbers.setdefault(key, len(numbers))


class _Tables:
    """Writes each variant's row, and collects what variants share: C definitions, sources, images and lookups."""

    def __init__(self) -> None:
        self.definitions: dict[str, None] = {}
        self.sources: dict[OpenClSource, int] = {}
        self.images: dict[str, int] = {}
        self.shape_sets: dict[str, int] = {}
        self.lookups: list[str] = []
        self.most_values = 0

    def variant(self, position: int, variant: Variant, weight_numbers: Sequence[int]) -> str:
        values: dict[Dimension, int] = {}
        tensors = (*variant.inputs.values(), *variant.outputs.values())
        extents = [_number(values, extent) for tensor in tensors for extent in tensor.shape]
        launches, arguments = self._launches(position, variant, weight_numbers, values)
        self.most_values = max(self.most_values, len(values))
        self._define(_evaluator(f"evaluate_{position}", variant, values))
        if variant.host:
            self._define(host_function(f"program_{position}", variant, variant.host, values))
        features = (_braces(c_string(name), *place) for name, *place in required_features(variant.target))
        return _braces(
            c_string(variant.target.name),
            _counted("Feature", features),
            _number(self.shape_sets, shapes_taken(variant, with_state=True)),
            _counted("Symbol", _symbols(variant)),
            f"evaluate_{position}",
            f"program_{position}" if variant.host else 0,
            _array("Value", extents or [0]),
            _array("InputAxis", _input_axes(variant)),
            _counted("uint64_t", variant.prepared_bytes),
            _counted("char *const", (c_string(kernel.name) for kernel in variant.kernels)),
            sum(len(kernel.launches) for kernel in variant.prepare),
            _counted("Launch", launches),
            _counted("Argument", arguments),
        )

    def _launches(
        self, position: int, variant: Variant, weight_numbers: Sequence[int], values: dict[Dimension, int]
    ) -> tuple[list[str], list[str]]:
        """The rows of the variant's launches, and those of their arguments. Their counts are added to `values`."""
        sources = {function: source for source in variant.sources for function in source.functions}
        launches, arguments = [], list[str]()
        for number, kernel in (*enumerate(variant.prepare), *enumerate(variant.kernels)):
            for launch in kernel.launches:
                if isinstance(launch, CpuLaunch):
                    own_fields = self._cpu_fields(launch, len(variant.symbols))
                else:
                    own_fields = self._opencl_fields(launch, sources[launch.function])
                counts = _braces(*(_number(values, count) for count in launch.counts))
                lookups = f"{len(self.lookups)}, {len(kernel.lookups)}"
                launches.append(_braces(number, len(arguments), len(launch.arguments), lookups, counts, own_fields))
                arguments += self._arguments(launch, position, weight_numbers)
            self.lookups += kernel.lookups
        return launches, arguments

    def _define(self, text: str) -> None:
        self.definitions[text] = None

    def _cpu_fields(self, launch: CpuLaunch, sizes: int) -> str:
        tensors = len(launch.arguments)
        caller = f"call_{tensors}_{sizes}"
        types = ["void *"] * tensors + ["int64_t"] * (sizes + 2) + ["void *", "int64_t *"]
        values = [f"tensors[{at}]" for at in range(tensors)] + [f"sizes[{at}]" for at in range(sizes)]
        values += ["task", "previous", "scratch", "status"]
        self._define(
            f"static void {caller}(Function *function, void *const *tensors, const int64_t *sizes, int64_t task,\n"
            "        int64_t previous, void *scratch, int64_t *status) {\n"
            "    (void)tensors, (void)sizes;\n"
            f"    ((void (*)({', '.join(types)}))function)({', '.join(values)});\n}}"
        )
        self._define(f'__attribute__((visibility("hidden"))) Function {launch.function};')
        return f".function = {launch.function}, .caller = {caller}"

    def _opencl_fields(self, launch: OpenClLaunch, source: OpenClSource) -> str:
        return (
            f".name = {c_string(launch.function)}, .source = {_number(self.sources, source)}, "
            f".rank = {len(launch.groups)}, .group_size = {_braces(*launch.group_size)}, "
            f".local_bytes = {launch.local_bytes}, .part = {launch.part}, .overlaps = {int(launch.overlaps)}"
        )

    def _arguments(self, launch: CpuLaunch | OpenClLaunch, variant: int, weight_numbers: Sequence[int]) -> list[str]:
        images = {image.argument: image for image in launch.images} if isinstance(launch, OpenClLaunch) else {}

        def entry(position: int, argument: Argument) -> str:
            is_weight = argument.space is Space.WEIGHT
            space = f"SPACE_{argument.space.name}"
            number = weight_numbers[argument.number] if is_weight else argument.number
            if image := images.get(position):
                row = _braces(space, 0 if is_weight else variant, number, image.width, image.height, int(image.half))
                return _braces(space, number, 0, 1 + _number(self.images, row))
            unit = 1 if isinstance(launch, CpuLaunch) else argument.element_bytes
            return _braces(space, number, argument.offset // unit, 0)

        return [entry(position, argument) for position, argument in enumerate(launch.arguments)]


def _symbols(variant: Variant) -> Iterator[str]:
    axes = defining_axes(tensor.shape for tensor in variant.inputs.values())
    for symbol in variant.symbols:
        yield _braces(*axes.get(symbol, _SET_BY_HOST), symbol.low, symbol.high)


def _input_axes(variant: Variant) -> Iterator[str]:
    names = list(variant.inputs)
    axes = defining_axes(tensor.shape for tensor in variant.inputs.values())
    for tensor in variant.inputs.values():
        for extent in tensor.shape:
            sources = sorted({(axes[symbol].input, axes[symbol].axis) for symbol in index.symbols(extent)})
            tied_to = " and ".join(f"axis {axis} of '{names[number]}'" for number, axis in sources)
            step = math.gcd(*(factor for monomial, factor in index.terms(extent) if monomial)) or 1
            yield _braces(*index.bounds(extent), step, c_string(tied_to) if tied_to else 0)


def _evaluator(name: str, variant: Variant, values: Iterable[Dimension]) -> str:
    """What only the host program can tell stands at its bound, which is what a caller must leave room for."""
    known = (index.largest(value) if variant.is_computed(value) else value for value in values)
    body = "".join(f"    values[{at}] = {c_size(value, variant.symbols)};\n" for at, value in enumerate(known))
    return f"static void {name}(const int64_t *sizes, int64_t *values) {{\n    (void)sizes, (void)values;\n{body}}}"


def _tensor(port: Port) -> str:
    return _braces(
        c_string(port.name),
        f"SKETCHFUSE_{port.dtype.name}",
        port.dtype.size,
        _counted("int64_t", (extent if isinstance(extent, int) else -1 for extent in port.shape)),
        _array("int64_t", port.example_shape),
        port.largest_bytes,
    )


def _tensors(passed: Sequence[Port], kept: Iterable[Port]) -> str:
    """The count is of the caller's alone."""
    return f"{len(passed)}, {_array('sketchfuse_tensor', map(_tensor, (*passed, *kept)))}"


def _kept(kept: KeptTensor) -> str:
    first = ("OPEN_EXTENT" if extent is None else extent for extent in kept.first_shape)
    axis = -1 if kept.axis is None else kept.axis
    return _braces(axis, _array("int64_t", first), _array("int64_t", kept.largest_shape))


def _source(source: OpenClSource) -> str:
    return _braces(*map(c_string, (source.text, source.options, " ".join(source.extensions))))


def tables_source(program: Program, weights: WeightsFile, embed_weights: bool) -> str:
    tables = _Tables()
    variants = program.variants
    rows = [tables.variant(position, variant, weights.numbers[position]) for position, variant in enumerate(variants)]
    (inputs, outputs), state = ports(program), kept_tensors(program)
    description = _braces(
        c_string(program.name),
        c_string(target_kind(variants[0].target)),
        c_string("; or ".join(dict.fromkeys(map(shapes_taken, variants)))),
        _tensors(inputs, (kept.input for kept in state)),
        _tensors(outputs, (kept.output for kept in state)),
        _counted("sketchfuse_property", (_braces(*map(c_string, item)) for item in program.metadata.items())),
        workspace_bytes(program),
        weights.size,
        max(len(variant.kernels) for variant in variants),
    )
    kernels = [kernel for variant in variants for kernel in (*variant.prepare, *variant.kernels)]
    launches = [launch for kernel in kernels for launch in kernel.launches]
    preference = sorted(range(len(variants)), key=lambda at: -len(required_features(variants[at].target)))
    embedded = embedded_weights_symbol(program.name)
    definition = _braces(
        description,
        f"&{target_kind(variants[0].target)}_backend",
        int(any(isinstance(extent, str) for port in inputs for extent in port.shape)),
        max(len(variant.symbols) for variant in variants),
        tables.most_values,
        max((launch.scratch_bytes for launch in launches if isinstance(launch, CpuLaunch)), default=0),
        _counted("Variant", rows),
        _array("size_t", preference),
        c_string(f"{program.name}.weights"),
        embedded if embed_weights else 0,
        f"{weights.checksum}u",
        _counted("Weight", (_braces(span.offset, span.bytes) for span in weights.spans)),
        _counted("Source", map(_source, tables.sources)),
        _counted("Image", tables.images),
        _counted("char *const", map(c_string, tables.lookups)),
        _counted("Kept", map(_kept, state)),
    )
    declarations = ['#include "tables.h"', f"extern const unsigned char {embedded}[];", *tables.definitions]
    return "\n".join([*declarations, f"const Tables tables = {definition};\n"])
