"""sketchfuse behind ONNX's backend interface, through compiled kernels.

A model is compiled when it first runs, for the shapes of its inputs and for the values of those that decide an axis,
or a size that nothing bounds. Other keyword arguments are options of `compile`.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.types import Array, DType
from sketchfuse.runtime import load

from .driver.api import compile
from .frontends.bindings import Bindings
from .frontends.onnx import read_onnx
from .frontends.onnx.limits import NEWEST_OPSET
from .frontends.onnx.reader import model_inputs
from .frontends.onnx.refusals import UnsupportedModel
from .frontends.onnx.specialising import specialise
from .frontends.onnx.tensors import TYPE_CODES, read_tensor

__all__ = ["SketchfuseBackend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "cpu", "OPENCL": "opencl"}


class PreparedModel(BackendRep):
    """Keeps the package of its last run, and compiles again only for other shapes or deciding values."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options
        self._package: Any = None
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._deciding: dict[str, Array] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs in order, for inputs in order or by name."""
        if kwargs:
            raise UserError(f"run takes no options; give {', '.join(kwargs)} to prepare")
        arrays = self._by_name(inputs)
        is_compiled = self._package is not None and self._shapes == {
            name: array.shape for name, array in arrays.items()
        }
        if not is_compiled or not all(np.array_equal(arrays[name], array) for name, array in self._deciding.items()):
            self._compile(arrays)
        outputs = self._package.run({name: array for name, array in arrays.items() if name not in self._deciding})
        names = [output.name for output in self._model.graph.output]
        results: tuple[Any, ...] = namedtupledict("Outputs", names)(*(outputs[name] for name in names))
        return results

    def _by_name(self, inputs: Any) -> dict[str, Array]:
        names = [declared.name for declared in model_inputs(self._model.graph)]
        given = [inputs] if isinstance(inputs, np.ndarray) else inputs
        if len(given) != len(names) or (isinstance(given, Mapping) and set(given) != set(names)):
            raise UserError(f"the model takes {len(names)} inputs: {', '.join(map(repr, names))}")
        values = [given[name] for name in names] if isinstance(given, Mapping) else given
        arrays = (read_tensor(value, None) if isinstance(value, onnx.TensorProto) else value for value in values)
        return dict(zip(names, map(np.asarray, arrays), strict=True))

    def _compile(self, arrays: Mapping[str, Array]) -> None:
        model, remaining = specialise(self._model, arrays, self._options.get("data_bound"))
        with tempfile.TemporaryDirectory() as folder:
            source, package = Path(folder, "model.onnx"), Path(folder, "package")
            onnx.save(model, source)
            compile(source, package, shapes={name: array.shape for name, array in remaining.items()}, **self._options)
            self._package = load(package)
        self._shapes = {name: array.shape for name, array in arrays.items()}
        self._deciding = {name: array.copy() for name, array in arrays.items() if name not in remaining}


class SketchfuseBackend(Backend):
    """Its devices are CPU and OPENCL, which ONNX also spells CPU:0 and OPENCL:0."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _target_of(device) is not None

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """False if the model is refused whatever its inputs are."""
        return cls.supports_device(device) and _refusal_of(model, kwargs.get("data_bound")) is None

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise UserError(f"there is no device {device!r}; use {' or '.join(_TARGETS)}")
        if refusal := _refusal_of(model, kwargs.get("data_bound")):
            raise refusal
        return PreparedModel(model, {"target": _target_of(device), **kwargs})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`outputs_info` is not needed, since the results' types are inferred."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        graph = onnx.GraphProto(node=[node], output=[onnx.ValueInfoProto(name=name) for name in node.output if name])
        for name, array in arrays.items():
            element = TYPE_CODES[DType.of(array.dtype)]
            graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
        opset = kwargs.pop("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
        return cls.run_model(model, arrays, device, **kwargs)


def _target_of(device: str) -> str | None:
    return _TARGETS.get(device.upper().removesuffix(":0"))


def _refusal_of(model: onnx.ModelProto, data_bound: int | None) -> UnsupportedModel | None:
    """What is refused for a reason that the shapes and values of a run cannot remove."""
    try:
        read_onnx(model, Bindings(data_bound=data_bound))
    except UnsupportedModel as error:
        lasting = [refusal for refusal in error.refusals if not refusal.deciding_inputs]
        return UnsupportedModel(lasting) if lasting else None
    except UserError:
        pass  # Perhaps only an open dimension. If it is more, the first run says so.
    return None


is_compatible = SketchfuseBackend.is_compatible
prepare = SketchfuseBackend.prepare
run_model = SketchfuseBackend.run_model
run_node = SketchfuseBackend.run_node
supports_device = SketchfuseBackend.supports_device
