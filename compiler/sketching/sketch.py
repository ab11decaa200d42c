"""Contexts, and the sketches that are built in them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sketchfuse.ir import ops
from sketchfuse.ir.arguments import checked, checked_attribute
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.calling import one_or_all
from sketchfuse.ir.errors import UserError, ValidationError, require
from sketchfuse.ir.fusion.verdict import ACCEPTED, Refusal, Verdict
from sketchfuse.ir.graph import Graph, Value
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.printer import to_text
from sketchfuse.ir.types import DType, TensorType
from sketchfuse.runtime.arrays import as_array
from sketchfuse.runtime.errors import PackageError

from ..driver.loading import LoadOptions
from ..fusion.policies import POLICIES
from ..planning import make_scheduler
from ..system.limits import checked_type
from .draft import Draft
from .release_one import no_softmax_down_an_image
from .tensor import Operand, Tensor, as_tensors
from .workload import Workload, Workshop


class FusionError(UserError):
    """An operator cannot join a sketch. `verdict` is what `check` would have answered."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict
        self.rule, self.reason = verdict.rule, verdict.reason


class Context:
    """A target and a rule set, `"ours"` or `"acl"`. Its workloads share one pool of threads, or one OpenCL queue.

    `threads` and `device` are as in `load`, and the other options as in `compile`.
    """

    def __init__(
        self,
        target: str = "cpu",
        rules: str = "ours",
        *,
        threads: int | None = None,
        device: str | int | None = None,
        **options: Any,
    ) -> None:
        if rules not in ("ours", "acl"):
            raise UserError(f"rules must be 'ours' or 'acl', not {rules!r}")
        self.target, self.rules = target, rules
        self._rules = POLICIES["acl"].rules if rules == "acl" else (no_softmax_down_an_image,)
        self._workshop = Workshop(target, LoadOptions(threads, device), options)
        self._scheduler = make_scheduler(self._workshop.target, self._workshop.settings)

    def tensor(self, name: str, dtype: DType | DTypeLike, shape: Sequence[int]) -> Tensor:
        """A tensor that each run is given. `dtype` is spelled as in `.sf`, such as "f32", or is a NumPy type."""
        extents = checked_attribute("shape", shape, tuple[int, ...])
        require(min(extents, default=0) >= 0, f"the shape of {name!r} holds a negative size")
        return Tensor(Value(_checked_name(name), checked_type(TensorType(_element_type(dtype), extents))))

    def constant(self, name: str, array: ArrayLike) -> Tensor:
        """A tensor whose values are copied now, so that they can be folded and packed once."""
        try:
            given = as_array(f"constant {name!r}", array)
        except PackageError as error:
            raise UserError(str(error)) from None
        data = np.array(given, given.dtype.newbyteorder("="), order="C")
        return Tensor(Builder().constant(data, name=_checked_name(name)))

    def sketch(self) -> Sketch:
        return Sketch(self)

    def is_supported(self, operator: Operator, *operands: Operand) -> Verdict:
        """Whether this target builds the operator on its own, for operands of these types."""
        names = (f"operand_{position}" for position in range(len(operands)))
        return self.sketch().check(operator, *map(self._stand_in, operands, names))

    def _stand_in(self, operand: Operand, name: str) -> Operand:
        return Tensor(Value(name, operand.type)) if isinstance(operand, Tensor) and operand.is_virtual else operand


class Sketch:
    """Operators that run as one kernel. A refusal leaves it as it was."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._draft = Draft()
        self._adopted: Mapping[Tensor, Value] = {}
        """The results of arithmetic on user tensors that has joined this sketch."""

    def check(self, operator: Operator, *operands: Operand) -> Verdict:
        """Whether `add` would accept this. If not, the verdict is false, and has the `rule` and the `reason`."""
        try:
            self._extended(operator, operands, None)
        except FusionError as error:
            return error.verdict
        return ACCEPTED

    def add(self, operator: Operator, *operands: Operand, name: str | None = None) -> Any:
        """Append an operator and give its virtual result, or a tuple if it has several. Raises `FusionError`."""
        self._draft, self._adopted = self._extended(operator, operands, name)
        if isinstance(operator, ops.Output):
            name, value = list(self._draft.outputs.items())[-1]
            return Tensor(Value(name, value.type))
        return one_or_all([Tensor(value, self) for value in self._draft.newest])

    def output(self, name: str, tensor: Tensor) -> Tensor:
        """Store a result, from the middle of a chain too. Gives the user tensor, which other sketches may read."""
        stored: Tensor = self.add(ops.Output(), tensor, name=_checked_name(name))
        return stored

    @property
    def id(self) -> str:
        """Names the workload before it is built: a digest of the sketch, target, options and compiler."""
        return self._context._workshop.identify(self._graph())

    def configure(self, blob: bytes | None = None) -> Workload:
        """Compile, or take from the disk cache or a `blob`, and prepare to run. The sketch may go on growing."""
        return Workload(self._graph(), self._context._workshop, blob)

    def __str__(self) -> str:
        """The sketch as `.sf` text."""
        return to_text(self._graph()) if self._draft.outputs else f"a sketch of {len(self._draft.nodes)} operators"

    def _graph(self) -> Graph:
        if not self._draft.outputs:
            raise UserError("the sketch stores nothing; call sketch.output(name, tensor) first")
        return self._draft.graph()

    def _extended(
        self, operator: Operator, operands: tuple[Operand, ...], name: str | None
    ) -> tuple[Draft, Mapping[Tensor, Value]]:
        if not isinstance(operator, Operator):
            raise UserError(f"expected an operator, such as ops.Relu(), not {operator!r}")
        draft, adopted = self._draft, dict(self._adopted)

        def value_of(tensor: Tensor) -> Value:
            nonlocal draft
            require(
                tensor._sketch in (None, self),
                f"{tensor.name!r} is virtual in another sketch; store it there with output(), and read that",
            )
            if tensor._recipe and tensor not in adopted:
                inputs = list(map(value_of, tensor._recipe.operands))
                draft = self._judged(draft.with_operator(tensor._recipe.operator, inputs))
                adopted[tensor] = draft.nodes[-1].output
            return adopted.get(tensor, tensor._value)

        try:
            inputs = list(map(value_of, as_tensors(operands)))
            if isinstance(operator, ops.Output):
                return self._judged(draft.with_output(*_destination(draft, inputs, name))), adopted
            return self._judged(draft.with_operator(checked(operator), inputs, name)), adopted
        except Refusal as refusal:
            raise FusionError(refusal.verdict) from None
        except UserError as error:
            raise FusionError(Verdict("invalid", str(error))) from None

    def _judged(self, draft: Draft) -> Draft:
        context = self._context
        return draft.judged(context._rules, context._workshop.settings, context._scheduler)


def _destination(draft: Draft, operands: Sequence[Value], name: str | None) -> tuple[str, Value]:
    """What an Output stores, and where. As in ACL, a second operand may be the user tensor to store into."""
    require(len(operands) in (1, 2), "output takes the operands (x, [destination])")
    if len(operands) == 1:
        return name or f"output_{len(draft.outputs)}", operands[0]
    source, destination = operands
    is_user = not destination.is_constant and all(destination not in node.outputs for node in draft.nodes)
    require(is_user, "an output's destination must come from context.tensor")
    require(source.type == destination.type, f"cannot store {source.type} in {destination.type}")
    return destination.name, source


def _checked_name(name: str) -> str:
    require(isinstance(name, str) and name and "\0" not in name, f"a tensor's name must be text, not {name!r}")
    return name


def _element_type(dtype: Any) -> DType:
    # NumPy reads "i8" and "f16" as counts of bytes, so our spelling goes first.
    if isinstance(dtype, str) and dtype in tuple(DType):
        return DType(dtype)
    try:
        return DType.of(dtype)
    except TypeError:
        raise ValidationError(f"{dtype!r} is not an element type; use one of {', '.join(DType)}") from None
