"""`Code`, with the constructs that TVM would misprint in OpenCL C spelled another way."""

from collections.abc import Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any

from tvm import tirx

from sketchfuse.ir import index
from sketchfuse.ir.index import Index

from ...target.device import VECTOR_WIDTHS
from ..code import Code, Expr, lanes_of, widen
from ..scalar.vector import Vector, exact


@cache
def helper_text(name: str) -> str:
    """One of the `.cl` files here."""
    return (Path(__file__).parent / name).read_text("utf-8")


class OpenClCode(Code):
    def select(self, condition: Expr | bool, chosen: Expr, otherwise: Expr) -> Expr:
        if isinstance(condition, bool):
            return chosen if condition else otherwise
        count = max(map(lanes_of, (condition, chosen, otherwise)))
        sides = (widen(exact(self, side), count) for side in (chosen, otherwise))
        return (tirx.if_then_else if lanes_of(condition) == 1 else tirx.Select)(condition, *sides)

    def shuffle(self, vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
        if len(vectors) == 1 and len(picks) == 1:
            return super().shuffle(vectors, picks)
        sources = [(Vector.of(self, vector), lane) for vector in vectors for lane in range(lanes_of(vector))]
        picked = (sources[pick] for pick in picks)
        return Vector.join([vector.pick([lane]) for vector, lane in picked]).expr

    def has_vectors_of(self, count: int) -> bool:
        return count in VECTOR_WIDTHS

    def at_most(self, *pairs: tuple[Index, Index]) -> Expr | bool:
        pairs = tuple(pair for pair in pairs if not index.at_most(*pair))
        count = max((self.width(left - right) for left, right in pairs), default=1)
        if count == 1:
            return super().at_most(*pairs)
        # A vector of truths has no type that can be widened, so gather the signs and compare once.
        # A chain of `max` would not do: for Hopper, NVIDIA's assembler 13.0 drops the sign in `max(max(a, -b), c)`.
        signs = reduce(tirx.BitwiseOr, (widen(self.index(right - left), count) for left, right in pairs))
        return tirx.LE(widen(self.index(0), count), self.bind(signs))

    def barrier(self) -> None:
        """Every work-item of the group must come here. Each then sees what the others wrote to local memory."""
        self.append(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    def _operation(self, atom: Any, type: str) -> Expr:
        if type != self.index_type:
            return super()._operation(atom, type)
        count = self.width(index.of(atom))
        if isinstance(atom, index.Minimum):
            if index.largest(index.of(atom)) > 0:
                return super()._operation(atom, type)
            # A maximum, as `ir.index` spells it. Written as one, its two negations cancel.
            return tirx.Max(*(widen(self.index(-side), count) for side in (atom.left, atom.right))) * self.index(-1)
        if count > 1 or index.bounds(atom.left)[0] < 0 or index.bounds(atom.right)[0] < 1:
            return super()._operation(atom, type)
        # TVM would print `convert_uint`, through which NVIDIA's compiler does not see that a divisor is constant.
        left, right = (tirx.call_pure_extern("uint32", "(uint)", self.index(side)) for side in (atom.left, atom.right))
        return tirx.call_pure_extern("int32", "(int)", tirx.Div(left, right))
