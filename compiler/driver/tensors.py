"""A model's inputs and outputs: seeded, or in the `.npy` and `.npz` files that users have."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sketchfuse.ir import index
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph, Value, defining_axes
from sketchfuse.ir.interpreter import sizes_of_symbols
from sketchfuse.ir.types import Array, DType, Shape, TensorType, shape_text, static
from sketchfuse.runtime import Model
from sketchfuse.runtime.errors import listed

from ..frontends.array_files import StoredArrays, read_numpy, write_npz
from ..frontends.bindings import Bindings
from ..frontends.formulas import formula
from ..system.files import replacing
from ..system.limits import require_memory

_MOST_ALIKE = 4
_MOST_SUMMARISED = 8


def seeded(types: Mapping[str, TensorType]) -> dict[str, Array]:
    """Normal floats, bytes of any value, and wider integers of 0 or 1, which serve as indices and as masks."""
    require_memory(sum(type.largest_bytes for type in types.values()), "seeding the inputs")
    generator = np.random.default_rng(0)

    def make(dtype: DType, shape: tuple[int, ...]) -> Array:
        high = 256 if dtype in (DType.U8, DType.I8) else 2
        drawn = generator.standard_normal(shape, np.float32) if dtype.is_float else generator.integers(0, high, shape)
        return np.asarray(drawn).astype(dtype.numpy, copy=False)

    return {name: make(type.dtype, static(type.shape)) for name, type in types.items()}


def example_of_graph(graph: Graph) -> dict[str, TensorType]:
    """The inputs' types, with each range of sizes at its middle."""
    sizes: dict[Any, index.Index] = {symbol: symbol.likely for symbol in graph.symbols}
    return {
        value.name: value.type.with_shape([index.substitute(extent, sizes) for extent in value.shape])
        for value in graph.inputs
    }


def with_first_state(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Adds zeros for each tensor of the state that is missing, as a new instance would start with."""
    given = [value for value in graph.inputs if value.name in inputs]
    sizes: dict[Any, index.Index] = {symbol: symbol.low for symbol in graph.symbols}
    for symbol, place in defining_axes(value.shape for value in given).items():
        shape = inputs[given[place.input].name].shape
        if symbol.low and place.axis < len(shape):
            sizes[symbol] = min(max(place.symbol_for(shape), 0), symbol.high)

    def zeros(value: Value) -> Array:
        return np.zeros(static([index.substitute(extent, sizes) for extent in value.shape]), value.dtype.numpy)

    return {value.name: inputs[value.name] if value in given else zeros(value) for value in graph.inputs}


def summarised(tensors: Mapping[str, object], separator: str = " ") -> str:
    """Names with their types or shapes. Of many that are alike, as a decoder's cache is, only the first is named."""
    alike: dict[str, list[str]] = {}
    for name, type in tensors.items():
        alike.setdefault(str(type), []).append(name)
    entries = []
    for name, type in tensors.items():
        first, *others = alike[str(type)]
        if len(others) < _MOST_ALIKE:
            entries.append(f"{name}{separator}{type}")
        elif name == first:
            entries.append(f"{name}{separator}{type} and {len(others)} more like it")
    unlisted = len(entries) - _MOST_SUMMARISED
    return ", ".join(entries[:_MOST_SUMMARISED]) + (f", and {unlisted} others" if unlisted > 0 else "")


def takes(graph: Graph, inputs: Mapping[str, Array]) -> bool:
    """Whether the inputs, which are of the right ranks, have sizes that the graph allows."""
    try:
        sizes = sizes_of_symbols(graph, inputs)
    except UserError:
        return False
    return all(sizes[symbol] in range(symbol.low, symbol.high + 1) for symbol in graph.symbols)


def graph_that_runs(graphs: Sequence[Graph], inputs: Mapping[str, Array]) -> Graph | None:
    """The one whose variant a package of these graphs picks for the inputs."""
    return next((graph for graph in graphs if takes(graph, inputs)), None)


def widest_first(model: Model) -> list[Mapping[str, Any]]:
    """The manifest's variants, with each whole range before the narrower variant for its small sizes."""

    def width(variant: Mapping[str, Any]) -> int:
        return sum(high for _, high, *_ in variant["symbols"].values())

    return sorted(model.manifest["variants"], key=width, reverse=True)


def example_of_package(model: Model, bindings: Bindings | None = None) -> dict[str, TensorType]:
    """As `example_of_graph`, for the widest variant that the bindings fit."""
    bindings = bindings or Bindings()
    refusals, tensors = [], model.inputs | model.state
    for variant in widest_first(model):
        try:
            shapes = _shapes_in(variant, bindings)
        except UserError as refusal:
            refusals.append(refusal)
        else:
            return {name: TensorType(DType.of(tensor.dtype), shapes[name]) for name, tensor in tensors.items()}
    shapes_taken = [f"{name}[{', '.join(map(str, tensor.shape))}]" for name, tensor in model.inputs.items()]
    raise UserError(f"{refusals[0]}; the package takes {listed(shapes_taken, str)}")


def _shapes_in(variant: Mapping[str, Any], bindings: Bindings) -> dict[str, Shape]:
    inputs, sizes = variant["inputs"] | variant.get("state", {}), dict[str, index.Dimension]()
    for name, (low, high, *step) in variant["symbols"].items():
        allowed = range(low, high + 1, *step)
        sizes[name] = allowed[len(allowed) // 2]
    sizes |= {
        extent: size
        for name, shape in bindings.shapes.items()
        for extent, size in zip(inputs.get(name, ()), shape, strict=False)
        if isinstance(extent, str)
    }
    sizes |= bindings.dimensions
    for extent in (extent for shape in inputs.values() for extent in shape):
        if isinstance(extent, str) and extent not in sizes:
            sizes[extent] = formula(extent, list(variant["symbols"]), sizes.__getitem__, extent)
    return replace(bindings, dimensions=sizes, own_names=bindings.own_names.union(variant["symbols"])).bind(inputs)


def read_arrays(arguments: Iterable[str], names: Collection[str], kind: str) -> dict[str, Array]:
    """Each argument is NAME=FILE, a `.npz` file of arrays by name, or the `.npy` file of the only `kind`."""
    found: dict[str, Array] = {}
    known = f"the model's {kind}s are {listed(names) or 'none'}"
    for argument in arguments:
        # Names and paths may both hold "=", so only the model knows where a name ends.
        name = max((known for known in names if argument.startswith(f"{known}=")), key=len, default=None)
        path = Path(argument if name is None else argument[len(name) + 1 :]).expanduser()
        if name is None and "=" in argument and not path.exists():
            raise UserError(f"there is no {kind} {argument.rpartition('=')[0]!r}; {known}")
        stored = read_numpy(path)
        # numpy.savez calls an array "arr_0" if it is given no name.
        is_unnamed = not isinstance(stored, StoredArrays) or (list(stored) == ["arr_0"] and "arr_0" not in names)
        if name is None and is_unnamed:
            if len(names) != 1:
                raise UserError(f"say which {kind} {path} is, as in NAME={path}; {known}")
            (name,) = names
        arrays = stored if name is None else {name: _one_array(stored, name, path)}
        assert isinstance(arrays, Mapping)
        for key, array in arrays.items():
            if key not in names:
                raise UserError(f"{path} holds {key!r}, but {known}")
            if key in found:
                raise UserError(f"{kind} {key!r} is given twice")
            found[key] = array
    return found


def _one_array(stored: Array | StoredArrays, name: str, path: Path) -> Array:
    """The array of that name, or else the file's only one."""
    if not isinstance(stored, StoredArrays):
        return stored
    if name not in stored and len(stored) != 1:
        raise UserError(f"{path} has no array {name!r}; it has {', '.join(map(repr, stored)) or 'none'}")
    return stored[name if name in stored else next(iter(stored))]


def conform(
    arrays: Mapping[str, Array], types: Mapping[str, TensorType], notify: Callable[[str], None]
) -> dict[str, Array]:
    """The inputs in the model's element types. Floats convert among themselves, and integers where they fit."""
    if missing := [f"{name!r} ({type})" for name, type in types.items() if name not in arrays]:
        raise UserError(f"missing input {listed(missing, str)}; give each as --input NAME=FILE.npy")
    result = {}
    for name, wanted in types.items():
        array, dtype = arrays[name], wanted.dtype
        _refuse_other_layout(name, array.shape, static(wanted.shape))
        with np.errstate(all="ignore"):
            result[name] = converted = array.astype(dtype.numpy, copy=False)
        if array.dtype != dtype.numpy:
            problem = f"input {name!r} is {array.dtype}, but the model takes {dtype.numpy}"
            if DType.of(array.dtype).is_float != dtype.is_float:
                raise UserError(f"{problem}; scale it as the model expects, and convert it with astype")
            if not np.all(np.isfinite(converted) == np.isfinite(array) if dtype.is_float else converted == array):
                raise UserError(f"{problem}, which cannot hold all of its values")
            notify(f"Converted input {name!r} from {array.dtype} to {dtype.numpy}.")
    return result


def _refuse_other_layout(name: str, given: Sequence[int], wanted: Sequence[int]) -> None:
    problem = f"input {name!r} has shape {shape_text(given)}, but the model takes {shape_text(wanted)}"
    if len(given) == len(wanted) == 4 and given[1:] != wanted[1:]:
        for order, has, needs in (((0, 3, 1, 2), "NHWC", "NCHW"), ((0, 2, 3, 1), "NCHW", "NHWC")):
            if tuple(given[axis] for axis in order[1:]) == tuple(wanted[1:]):
                raise UserError(f"{problem}: it looks like {has} given for {needs}; use array.transpose{order}")
    if len(wanted) > 1 and given == wanted[1:]:
        raise UserError(f"{problem}: it lacks the batch axis; use array[None]")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """A `.npz` file, or the `.npy` file of a single array. Types that NumPy cannot read back are widened."""
    arrays = {
        name: array.astype(DType.of(array.dtype).arithmetic.numpy) if array.dtype.kind == "V" else array
        for name, array in arrays.items()
    }
    is_single = path.suffix.lower() == ".npy"
    if is_single and len(arrays) != 1:
        raise UserError(f"{path} can hold one array, but there are {len(arrays)}; name a .npz file")
    with replacing(path) as draft, draft.open("wb") as file:
        if is_single:
            np.save(file, next(iter(arrays.values())))
        else:
            write_npz(file, arrays)
