"""A graph from `torch.compile`: what each of its arguments and results is, and its export to ONNX."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import sympy
import torch

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.types import Array

from .exports import Bounds, refusing, translated
from .fast_paths import SPELLED_OUT
from .tensors import from_numpy

Sizes = Mapping[Any, int]
"""By SymPy's expression."""


@dataclass(frozen=True)
class Exported:
    model: onnx.ModelProto
    """It takes the tensors. It gives the computed results, and then the new values of those that are `changed`."""
    bounds: Bounds
    changed: tuple[int, ...]


@dataclass(frozen=True)
class _Computed:
    """A result that the package gives."""

    output: int
    example: Any

    @cached_property
    def order(self) -> list[int]:
        """The axes as eager PyTorch lays them out in memory, since a later `view` may count on that."""
        strides = [_hint(stride) for stride in self.example.stride()]
        axes = list(range(len(strides)))
        return axes if 0 in strides else sorted(axes, key=lambda axis: -strides[axis])

    @cached_property
    def _inverse(self) -> list[int] | None:
        return None if self.order == sorted(self.order) else np.argsort(self.order).tolist()

    def restored(self, outputs: Sequence[Array]) -> Any:
        if not isinstance(self.example, torch.Tensor):
            return outputs[self.output].item()
        tensor = from_numpy(outputs[self.output])
        return tensor.permute(self._inverse) if self._inverse else tensor


@dataclass(frozen=True)
class _View:
    """A result that shares memory with an argument or with another result, and must go on doing so."""

    base: int | _Computed
    base_example: Any
    example: Any

    def of(self, base: Any, sizes: Sizes) -> Any:
        if self.example is self.base_example:
            return base
        shape, strides = (
            [_evaluated(size, sizes) for size in part] for part in (self.example.shape, self.example.stride())
        )
        start, base_start = (_evaluated(tensor.storage_offset(), sizes) for tensor in (self.example, self.base_example))
        return base.as_strided(shape, strides, base.storage_offset() + start - base_start)


class DynamoGraph:
    """Positions are among the graph's arguments."""

    def __init__(self, module: Any) -> None:
        self._module = module
        arguments = [node for node in module.graph.nodes if node.op == "placeholder"]
        self._examples = [node.meta["example_value"] for node in arguments]
        # Python's floats come wrapped in tensors.
        wrapped = [getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False) for node in arguments]
        self.tensors = tuple(
            position
            for position, example in enumerate(self._examples)
            if isinstance(example, torch.Tensor) and not wrapped[position]
        )
        self.parameters = tuple(position for position in self.tensors if _is_parameter(arguments[position]))
        self.dimensions: dict[Any, tuple[int, int]] = {}
        """For each size that is marked dynamic, a tensor and an axis that have it."""
        for position in self.tensors:
            for axis, extent in enumerate(self._examples[position].shape):
                if not _expression(extent).is_number:
                    self.dimensions.setdefault(_expression(extent), (position, axis))
        self.numbers = tuple(
            position
            for position, example in enumerate(self._examples)
            if position not in self.tensors and (wrapped[position] or _expression(example) not in self.dimensions)
        )
        """Those that are compiled in."""
        self._computed: dict[Any, _Computed] = {}
        (returned,) = module.graph.output_node().args
        self._results = [self._result(node, returned) for node in returned]
        self._refuse_gradients()

    def shape(self, position: int) -> list[Any]:
        """Each extent is an int, or one of `dimensions`."""
        extents = map(_expression, self._examples[position].shape)
        return [int(extent) if extent.is_number else extent for extent in extents]

    def numbers_in(self, arguments: Sequence[Any]) -> tuple[float, ...]:
        given = (arguments[position] for position in self.numbers)
        return tuple(number.item() if isinstance(number, torch.Tensor) else number for number in given)

    def least(self, dimension: Any) -> int:
        position, axis = self.dimensions[dimension]
        return max(int(self._examples[position].shape[axis].node.shape_env.bound_sympy(dimension).lower), 1)

    def export(self, arguments: Sequence[Any], *, is_dynamic: bool) -> Exported | None:
        """None for a graph of nothing but views."""
        changed: list[int] = []
        outer, numbers = self, dict(zip(self.numbers, self.numbers_in(arguments), strict=True))

        class Functional(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                copies = dict(zip(outer.tensors, map(torch.clone, tensors), strict=True))
                results = outer._run(copies, numbers)
                changed[:] = [position for position, copy in copies.items() if copy._version]
                return *results, *(copies[position] for position in changed)

        open_axes = tuple(
            {
                axis: torch.export.Dim.AUTO
                for axis, extent in enumerate(self.shape(position))
                if not isinstance(extent, int)
            }
            for position in self.tensors
        )
        with torch.inference_mode(False), torch.no_grad():
            tensors = (arguments[position] for position in self.tensors)
            examples = tuple(torch.empty_like(tensor, requires_grad=False) for tensor in tensors)
            with refusing("PyTorch cannot export this graph"):
                program = torch.export.export(
                    Functional(), examples, dynamic_shapes=(open_axes,) if is_dynamic else None, strict=False
                )
            return Exported(*translated(program), tuple(changed)) if self._computed or changed else None

    def results(self, arguments: Sequence[Any], outputs: Sequence[Array]) -> tuple[Any, ...]:
        computed = [result.restored(outputs) for result in self._computed.values()]
        if len(computed) == len(self._results) and not self._has_views:
            return tuple(computed)
        sizes = {dimension: arguments[position].shape[axis] for dimension, (position, axis) in self.dimensions.items()}
        sizes |= {
            _expression(example): argument
            for example, argument in zip(self._examples, arguments, strict=True)
            if isinstance(example, torch.SymInt)
        }

        def value(result: Any) -> Any:
            if isinstance(result, _View):
                return result.of(arguments[result.base] if isinstance(result.base, int) else value(result.base), sizes)
            return computed[result.output] if isinstance(result, _Computed) else result

        return tuple(map(value, self._results))

    @cached_property
    def _has_views(self) -> bool:
        return not all(isinstance(result, _Computed) for result in self._results)

    @cached_property
    def _computing(self) -> Any:
        """The graph, giving just what the package is to compute."""
        graph, nodes = torch.fx.Graph(), {}  # type: ignore[var-annotated]
        graph.graph_copy(self._module.graph, nodes)
        graph.output(tuple(nodes[node] for node in self._computed))
        for node in graph.nodes:
            node.target = SPELLED_OUT.get(node.target, node.target)
        return torch.fx.GraphModule(self._module, graph)

    def _run(self, tensors: Mapping[int, Any], numbers: Mapping[int, float]) -> list[Any]:
        def argument(position: int) -> Any:
            if position in tensors:
                return tensors[position]
            if position in self.numbers:
                # The graph takes a float out of its tensor with `item`, which NumPy's scalars have too.
                return np.float64(numbers[position]) if isinstance(numbers[position], float) else numbers[position]
            tensor, axis = self.dimensions[_expression(self._examples[position])]
            return tensors[tensor].shape[axis]

        outputs = []
        values = self._computing(*map(argument, range(len(self._examples))))
        for value, result in zip(values, self._computed.values(), strict=True):
            if not isinstance(value, torch.Tensor):
                outputs.append(torch.scalar_tensor(value, dtype=_type_of_number(value)))
            elif value.dtype != result.example.dtype:
                raise UserError(
                    f"exporting turns a result of {result.example.dtype} into {value.dtype}, as autocast may"
                )
            else:
                outputs.append(value.permute(result.order))
        return outputs

    def _result(self, node: Any, returned: Sequence[Any]) -> Any:
        if not isinstance(node, torch.fx.Node):
            return node
        example = node.meta["example_value"]
        if isinstance(example, torch.Tensor):
            sharers = [other for other in self._module.graph.nodes if _shares_memory(other, example)]
            base, base_example = sharers[0], sharers[0].meta["example_value"]
            if base.op == "placeholder" or sum(other in sharers for other in set(returned)) > 1:
                if example.dtype != base_example.dtype:
                    raise UserError(f"a result views {base_example.dtype} as {example.dtype}; clone it")
                positions = (position for position in self.tensors if self._examples[position] is base_example)
                return _View(
                    next(positions) if base.op == "placeholder" else self._compute(base), base_example, example
                )
        return self._compute(node)

    def _compute(self, node: Any) -> _Computed:
        return self._computed.setdefault(node, _Computed(len(self._computed), node.meta["example_value"]))

    def _refuse_gradients(self) -> None:
        examples = (result.example for result in self._computed.values())
        if any(getattr(example, "requires_grad", False) for example in examples):
            raise UserError(
                "this graph needs gradients, and sketchfuse is for inference; "
                "call it under torch.no_grad() or torch.inference_mode()"
            )


def _is_parameter(node: Any) -> bool:
    """Or a buffer, or another tensor that a module holds."""
    example = node.meta["example_value"]
    is_held = isinstance(example, torch.nn.Parameter) or "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())
    return is_held and all(_expression(extent).is_number for extent in example.shape) and example.numel() > 0


def _type_of_number(number: Any) -> Any:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


def _shares_memory(node: Any, tensor: Any) -> bool:
    example = node.meta.get("example_value")
    return isinstance(example, torch.Tensor) and example.untyped_storage()._cdata == tensor.untyped_storage()._cdata


def _expression(size: Any) -> Any:
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def _hint(size: Any) -> int:
    """Its value in the first call. Taking it as an int would make it static."""
    return int(size.node.hint if hasattr(size, "node") else size)


def _evaluated(size: Any, sizes: Sizes) -> int:
    return int(_expression(size).xreplace(sizes))
