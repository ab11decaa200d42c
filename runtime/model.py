"""Loads a package and runs it on arrays."""

import ctypes
import math
import os
import struct
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_size_t
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .arrays import as_array
from .cache import cache_folder, trim
from .contents import Bytes, Contents, read_blob, read_folder, write_blob
from .device_array import DeviceArray
from .errors import PackageError, listed, shape_text
from .library import Instance, LaunchTime, Message, Options, shape_pointers
from .manifest import tensors
from .opencl import check_process
from .outputs import Allocator, Output, Recycler, callers_outputs
from .state import read_state, write_state

Array: TypeAlias = NDArray[Any]
Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_OBJECT_HEAD_BYTES = object.__basicsize__
_EXTENT_BYTES = ctypes.sizeof(ctypes.c_int64)
_MOST_THREADS = 4096
_SPARSE_SHARE = 1 / 16
"""Of an output's bound. Copying more than this would cost the fresh pages that recycling saves."""
_REMEMBERED_SHAPES = 1024
_PROGRAM_CACHE_BYTES = 512 << 20
_PROGRAM_CACHE_FILES = 1024
_NO_LOCK = nullcontext()


@dataclass(frozen=True)
class KernelTime:
    name: str
    nodes: tuple[str, ...]
    schedule: str
    seconds: float
    flops: int
    bytes: int
    estimated_seconds: float
    """This and the two counts before it are the compiler's estimates."""
    tasks: int | None = None
    """The most tasks, or OpenCL work-groups, that could run at once: those of the kernel's widest launch.

    None for a package from release 1.
    """


class _Signature(NamedTuple):
    """What follows from one set of input shapes."""

    pointers: Any
    outputs: tuple[Output, ...]
    allocators: Mapping[str, Allocator]


class Model:
    """A loaded package. Threads may share one, and their calls take turns."""

    def __init__(self, contents: Contents, options: Options, share: "Model | None") -> None:
        self.manifest = contents.manifest
        self.id = contents.id
        self.inputs, self.outputs = tensors(self.manifest["inputs"]), tensors(self.manifest["outputs"])
        self.state = tensors(self.manifest.get("state", []))
        instance = Instance(contents, options, share._open() if share else None)
        device = instance.ask("device", ctypes.c_char_p)
        self.device: str | None = device.decode(errors="replace") if device is not None else None
        self.threads: int | None = instance.ask("threads", ctypes.c_int) or None
        self._instance: Instance | None = instance
        self._input_types = tuple((name, tensor.dtype) for name, tensor in self.inputs.items())
        self._input_pointers = struct.Struct(f"{len(self.inputs)}P").pack
        self._output_pointers = struct.Struct(f"{len(self.outputs)}P").pack
        self._output_starts = [0, *accumulate(len(tensor.shape) for tensor in self.outputs.values())]
        self._signatures: dict[Shapes, _Signature] = {}
        self._locks: dict[int, AbstractContextManager[object]] = {}
        self._recyclers: defaultdict[str, Recycler] = defaultdict(Recycler)

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """Takes NumPy arrays or DLPack producers by name, and returns arrays in the model's order.

        Outputs that `out` names are written into the caller's arrays. The others are new.
        """
        instance = self._open()
        with self._turn():
            _held, outputs, arguments = self._arguments(instance, inputs, out)
            if instance.computes_shapes:
                return self._run_shaped(instance, outputs, arguments, out or ())
            message = Message()
            if status := instance.run(instance.handle, *arguments, message):
                raise instance.library.failure(status, message)
            return outputs

    def reset(self, keep: int = 0) -> None:
        """Puts the state back as it was at load, or keeps only the first `keep` positions that runs appended."""
        instance = self._open()
        if not isinstance(keep, int | np.integer) or not 0 <= keep < 2**63:
            raise PackageError(f"keep must be a whole number of positions, not {keep!r}")
        if self.state:
            with self._turn():
                instance.library.call("reset", instance.handle, ctypes.c_int64(int(keep)))
        elif keep:
            raise PackageError("this package has no state, so it has no positions to keep; see --state")

    def get_state(self) -> dict[str, Array]:
        """A copy of each tensor of the state, named as the model's input was."""
        with self._turn():
            return read_state(self._open(), self.state)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replaces these tensors of the state with copies of the arrays. If one is refused, none is replaced."""
        with self._turn():
            write_state(self._open(), self.state, state)

    def seed(self, seed: int) -> None:
        """Restarts the model's random numbers. A model that is newly loaded has the seed 0."""
        instance = self._open()
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
            raise PackageError(f"the seed must be a whole number from 0 to 2**64 - 1, not {seed!r}")
        # Without the function, the package is from a release that had no random numbers.
        if instance.library.has("seed"):
            instance.library.function("seed", None)(instance.handle, ctypes.c_uint64(int(seed)))

    def profile(self, inputs: Mapping[str, Any]) -> list[KernelTime]:
        """Runs once, and gives each kernel's time in the order of running."""
        return [
            KernelTime(
                kernel["name"],
                tuple(kernel["nodes"]),
                kernel["schedule"],
                sum(launch.seconds for launch in launches),
                kernel["flops"],
                kernel["bytes"],
                kernel["estimated_seconds"],
                _most_tasks(launches),
            )
            for kernel, launches in self._profile_launches(inputs)
        ]

    def to_device(self, array: Any) -> DeviceArray:
        """OpenCL only: a copy of an array on this model's device."""
        array = _as_array("the array", array)
        result = DeviceArray(self._open(), array.shape, array.dtype)
        result.write(array)
        return result

    def enqueue(
        self, inputs: Mapping[str, DeviceArray], outputs: Mapping[str, DeviceArray] | None = None
    ) -> dict[str, DeviceArray]:
        """OpenCL only: queues a run and returns at once. Pass an earlier result as `outputs` to reuse its buffers."""
        instance = self._open()
        if not isinstance(inputs, Mapping) or inputs.keys() != self.inputs.keys():
            raise self._wrong_names(inputs)
        for name, dtype in self._input_types:
            if not isinstance(inputs[name], DeviceArray) or inputs[name].dtype != dtype:
                raise PackageError(f"input '{name}' must be a device array of {dtype}; make one with to_device")
        with self._turn():
            return self._enqueue(instance, inputs, outputs)

    def _enqueue(
        self, instance: Instance, inputs: Mapping[str, DeviceArray], outputs: Mapping[str, DeviceArray] | None
    ) -> dict[str, DeviceArray]:
        shapes = tuple(inputs[name].shape for name in self.inputs)
        signature = self._signatures.get(shapes) or self._signature(instance, shapes)
        results: dict[str, DeviceArray] = {}
        for name, shape, dtype in signature.outputs:
            result = DeviceArray(instance, shape, dtype) if outputs is None else outputs.get(name)
            if not isinstance(result, DeviceArray) or (result._largest_shape, result.dtype) != (shape, dtype):
                raise PackageError(f"output '{name}' must be a device array of {dtype}{shape_text(shape)}")
            if result in inputs.values() or result in results.values():
                raise PackageError(f"output '{name}' must not be an input or another output too")
            results[name] = result
        input_buffers = self._input_pointers(*(inputs[name].buffer for name in self.inputs))
        output_buffers = self._output_pointers(*(result.buffer for result in results.values()))
        arguments = instance.handle, signature.pointers, input_buffers, output_buffers
        if instance.computes_shapes:
            real_shapes = self._shapes_from(instance, "enqueue_shaped", *arguments)
            for result, shape in zip(results.values(), real_shapes, strict=True):
                result.shape = shape
        else:
            instance.library.call("enqueue", *arguments)
        makers = frozenset([instance]).union(*(array._makers for array in inputs.values()))
        for result in results.values():
            result._makers = makers
        return results

    def finish(self) -> None:
        """OpenCL only: waits for the queued runs, and reports any index out of range that they met."""
        instance = self._open()
        instance.library.call("finish", instance.handle)

    def cache_blob(self, id: str | None = None) -> bytes:
        """The package as bytes that `load` opens, with the programs as built for this OpenCL device."""
        instance = self._open()
        binaries = b"" if self.device is None else instance.binaries()
        return write_blob(instance.contents._replace(id=self.id if id is None else id, binaries=binaries))

    def close(self) -> None:
        """Release threads and memory, as soon as running calls and models that share them are done."""
        self._instance = None
        self._signatures.clear()
        self._recyclers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_shaped(
        self, instance: Instance, outputs: dict[str, Array], arguments: Sequence[Any], callers_own: Collection[str]
    ) -> dict[str, Array]:
        """The outputs have room for their bounds. A new one that fills little of that is copied, to free the room."""
        shapes = self._shapes_from(instance, "run_shaped", instance.handle, *arguments)
        for (name, array), shape in zip(outputs.items(), shapes, strict=True):
            filled = array.reshape(-1)[: math.prod(shape)].reshape(shape)
            is_sparse = name not in callers_own and filled.size < _SPARSE_SHARE * array.size
            outputs[name] = filled.copy() if is_sparse else filled
        return outputs

    def _shapes_from(self, instance: Instance, function: str, *arguments: Any) -> list[tuple[int, ...]]:
        """Calls one of the C functions that write the outputs' shapes."""
        extents = (ctypes.c_int64 * (self._output_starts[-1] + 1))()
        spans = list(pairwise(self._output_starts))
        addresses = (ctypes.addressof(extents) + start * _EXTENT_BYTES for start, _ in spans)
        instance.library.call(function, *arguments, self._output_pointers(*addresses))
        return [tuple(extents[start:end]) for start, end in spans]

    def _profile_launches(self, inputs: Mapping[str, Any]) -> list[tuple[Mapping[str, Any], list[LaunchTime]]]:
        """Runs once, and gives each kernel's entry in the manifest with its launches."""
        instance = self._open()
        with self._turn():
            _held, _outputs, arguments = self._arguments(instance, inputs)
            variant, launches = instance.profile(*arguments)
        kernels = self.manifest["variants"][variant]["kernels"]
        return [(kernel, launches.get(number, [])) for number, kernel in enumerate(kernels)]

    def _turn(self) -> AbstractContextManager[object]:
        """With a state, the outputs' shapes hold only until another thread's run changes it.

        Each process has its own lock, since a child of fork() may inherit one that is held.
        """
        return self._locks.setdefault(os.getpid(), threading.RLock()) if self.state else _NO_LOCK

    def _open(self) -> Instance:
        instance = self._instance
        if instance is None:
            raise PackageError("the model is closed; load it again")
        return instance

    def _arguments(
        self, instance: Instance, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> tuple[list[Array], dict[str, Array], tuple[Any, Any, Any]]:
        """The inputs to keep alive, the outputs, and the C call's shapes, inputs and outputs."""
        arrays = []
        for name, dtype in self._input_types:
            try:
                array = inputs[name]
            except (KeyError, IndexError, TypeError):
                raise self._wrong_names(inputs) from None
            if type(array) is not np.ndarray or array.dtype != dtype:
                array = _as_array(f"input '{name}'", array)
                if array.dtype != dtype:
                    raise PackageError(f"input '{name}' is {array.dtype}, but the package takes {dtype}; use astype")
            flags = array.flags
            arrays.append(array if flags.c_contiguous and flags.aligned else array.copy())
        if len(inputs) != len(arrays):
            raise self._wrong_names(inputs)
        shapes = tuple([array.shape for array in arrays])
        signature = self._signatures.get(shapes) or self._signature(instance, shapes)
        given = {} if out is None else callers_outputs(out, signature.outputs, arrays)
        outputs = {
            name: given[name] if name in given else signature.allocators[name](shape, dtype)
            for name, shape, dtype in signature.outputs
        }
        input_pointers = self._input_pointers(*map(_address, arrays))
        output_pointers = self._output_pointers(*map(_address, outputs.values()))
        return arrays, outputs, (signature.pointers, input_pointers, output_pointers)

    def _signature(self, instance: Instance, shapes: Shapes) -> _Signature:
        for (name, tensor), shape in zip(self.inputs.items(), shapes, strict=True):
            if len(shape) != len(tensor.shape):
                raise PackageError(
                    f"input '{name}' has shape {shape_text(shape)}, but the package takes {shape_text(tensor.shape)}"
                )
        pointers = shape_pointers(shapes)
        if self.state:
            results = self._shapes_from(instance, "next_output_shapes", instance.handle, pointers)
        else:
            results = self._shapes_from(instance, "output_shapes", pointers)
        outputs = tuple(
            Output(name, shape, tensor.dtype)
            for (name, tensor), shape in zip(self.outputs.items(), results, strict=True)
        )
        allocators = {name: self._recyclers[name].allocator(shape, dtype) for name, shape, dtype in outputs}
        signature = _Signature(pointers, outputs, allocators)
        if len(self._signatures) >= _REMEMBERED_SHAPES:
            self._signatures.clear()
        if not self.state:  # With one, the same inputs may give other shapes next time.
            self._signatures[shapes] = signature
        return signature

    def _wrong_names(self, inputs: object) -> PackageError:
        takes = f"the package takes {listed(self.inputs) or 'no inputs'}"
        takes += ", and keeps its state itself; see set_state" if self.state else ""
        if not isinstance(inputs, Mapping):
            return PackageError(f"pass the inputs as a dict from name to array; {takes}")
        wrong = {
            "unknown": [name for name in inputs if name not in self.inputs],
            "missing": [name for name in self.inputs if name not in inputs],
        }
        problems = [f"{kind} input {listed(names)}" for kind, names in wrong.items() if names]
        return PackageError("; ".join([*problems, takes]))


def _most_tasks(launches: Sequence[LaunchTime]) -> int | None:
    counts = [launch.tasks for launch in launches if launch.tasks is not None]
    return max(counts, default=0) if len(counts) == len(launches) else None


def _address(array: Array) -> int:
    """NumPy's `PyArray_DATA`, whose place its binary interface fixes. `ctypes.data` takes ten times as long."""
    return c_size_t.from_address(id(array) + _OBJECT_HEAD_BYTES).value


def _as_array(what: str, value: Any) -> Array:
    if isinstance(value, DeviceArray):
        raise PackageError(f"{what} is on the device; pass it to enqueue, or fetch it with numpy()")
    return as_array(what, value)


def load(
    package: str | os.PathLike[str] | Bytes,
    threads: int | None = None,
    device: str | int | None = None,
    *,
    share: Model | None = None,
    copy_weights: bool = False,
    cache: bool = True,
    id: str | None = None,
) -> Model:
    """Open a package's folder, or a blob. A package is native code: load only those that you trust.

    `threads` is for CPU packages and `device` for OpenCL ones. `share` is a model whose threads or queue this one
    uses. `copy_weights` moves the weights into huge pages. `cache` keeps built OpenCL programs in the user's cache
    folder. If `id` is given, a blob with another is refused.
    """
    contents = read_blob(package) if isinstance(package, Bytes) else read_folder(Path(package))
    if id is not None and contents.id != id:
        raise PackageError(
            f"{contents.place} is stale: its id is {contents.id}, not {id}, so it was made from another model, "
            "target, options or compiler; configure or compile it again"
        )
    if threads is not None and not (isinstance(threads, int | np.integer) and 1 <= threads <= _MOST_THREADS):
        raise PackageError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}")
    options = Options(threads=int(threads or 0), copy_weights=bool(copy_weights))
    if device is not None:
        options.device = os.fsencode(str(device))
    if contents.manifest["target"] == "opencl":
        check_process()
        if cache and (programs := cache_folder("opencl")):
            trim(programs, _PROGRAM_CACHE_BYTES, _PROGRAM_CACHE_FILES)
            options.cache_folder = os.fsencode(programs)
    return Model(contents, options, share)
