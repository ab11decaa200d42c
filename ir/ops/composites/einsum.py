"""Einstein summation, as transposes and matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ... import index
from ...builder import Builder
from ...errors import require
from ...graph import Value
from ...operator import AclClass, Composite
from ...types import Shape, broadcast_shapes, static
from ..components.contractions import MatMul
from .terms import Term

__all__ = ["Einsum"]

_SUBSCRIPTS = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


@dataclass(frozen=True)
class Einsum(Composite):
    """As in NumPy. Operands are multiplied from left to right."""

    equation: str
    acl_class = AclClass.COMPLEX

    def decompose(self, builder: Builder, first: Value, *others: Value) -> Value:
        values = (first, *others)
        require(all(value.dtype == first.dtype for value in others), "the element types differ; cast one operand")
        labels, wanted = self._parse([value.rank for value in values])
        # 16-bit floats are widened only if a partial result would otherwise be rounded.
        is_one_step = len(values) == 2 and _is_one_product(values, labels, wanted)
        terms = [Term(builder, value) if is_one_step else Term(builder, value).widened() for value in values]
        factors = [Factor(term, names).without_repeats() for term, names in zip(terms, labels, strict=True)]
        _check_extents(factors)
        factors = [factor.without_units() for factor in factors]
        product = factors[0]
        for position, factor in enumerate(factors[1:], 2):
            left, right = (factor, product) if _ends_in_left(wanted, product, factor) else (product, factor)
            product = left.times(right, {*wanted, *(label for later in factors[position:] for label in later.labels)})
        result = product.summed_to(wanted).arranged(*([label] for label in wanted))
        return result.cast(first.dtype).value

    def _parse(self, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
        """The labels of each operand's axes and of the result's. An ellipsis becomes numbers, up to -1."""
        left, arrow, right = self.equation.replace(" ", "").partition("->")
        texts = left.split(",")
        require(all(map(_SUBSCRIPTS.fullmatch, (*texts, right))), f"{self.equation!r} is not an einsum equation")
        require(len(texts) == len(ranks), f"the equation has {len(texts)} operands, but got {len(ranks)}")
        hidden = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks, strict=True)]
        for text, rank, count in zip(texts, ranks, hidden, strict=True):
            require(count == 0 or (count > 0 and "..." in text), f"{text!r} does not fit a tensor of rank {rank}")
        if not arrow:
            unrepeated = (letter for letter, uses in Counter(left).items() if uses == 1 and letter.isalpha())
            right = "..." + "".join(sorted(unrepeated))
        labels, wanted = list(map(_spell, texts, hidden)), _spell(right, max(hidden))
        require(len(set(wanted)) == len(wanted), "the result repeats a subscript")
        require(set(wanted) <= set().union(*labels), "the result has a subscript that no operand has")
        return labels, wanted


def _check_extents(factors: Sequence["Factor"]) -> None:
    """Refuses axes with one label whose extents do not broadcast."""
    extents: dict[str, Shape] = {}
    for factor in factors:
        for label, extent in zip(factor.labels, factor.term.shape, strict=True):
            extents[label] = broadcast_shapes(extents.get(label, ()), (extent,))


def _is_one_product(pair: Sequence[Value], labels: Sequence[Sequence[str]], wanted: Sequence[str]) -> bool:
    """Whether neither of two operands has an axis to sum over by itself."""
    left, right = (
        {label for label, extent in zip(names, value.shape, strict=True) if extent != 1}
        for value, names in zip(pair, labels, strict=True)
    )
    return left ^ right <= set(wanted)


def _ends_in_left(wanted: Sequence[str], left: "Factor", right: "Factor") -> bool:
    """Whether a batch of products would come out transposed, as Keras spells attention's scores.

    With no batch the right operand is likely a weight, and stays where products want it.
    """
    is_batched = any(label in left.labels and label in right.labels for label in wanted)
    return is_batched and wanted[-1] in left.labels and wanted[-1] not in right.labels


def _spell(text: str, hidden: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    return [*before, *map(str, range(-hidden if ellipsis else 0, 0)), *after]


@dataclass(frozen=True)
class Factor:
    """A tensor with a label on each axis."""

    term: Term
    labels: Sequence[str]

    def extents(self, labels: Sequence[str]) -> Shape:
        return tuple(self.term.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels)

    def arranged(self, *groups: Sequence[str]) -> Term:
        """One axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        return self.term.transpose(order).reshape(index.product(self.extents(group)) for group in groups)

    def without_repeats(self) -> "Factor":
        """The diagonal, wherever a label is repeated."""
        term, labels = self.term, list(self.labels)
        while repeated := [label for label in labels if labels.count(label) > 1]:
            pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
            rest = [axis for axis in range(term.rank) if axis not in pair]
            (extent,) = static([term.shape[pair[0]]], "the size of a diagonal")
            require(extent == term.shape[pair[1]], f"the axes labelled {repeated[0]} differ in size")
            term = term.transpose(rest + pair)
            term = term.reshape((*term.shape[:-2], extent * extent)).slice(-1, 0, extent, extent + 1)
            labels = [*(labels[axis] for axis in rest), repeated[0]]
        return Factor(term, labels)

    def without_units(self) -> "Factor":
        """An axis of one element broadcasts, which is to say that the factor does not depend on its label."""
        kept = [label for label, extent in zip(self.labels, self.term.shape, strict=True) if extent != 1]
        return Factor(self.term.reshape(self.extents(kept)), kept)

    def summed_to(self, needed: Collection[str]) -> "Factor":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return Factor(self.term.reduce("sum", axes).squeeze(axes), [label for label in self.labels if label in needed])

    def times(self, other: "Factor", needed: Collection[str]) -> "Factor":
        """The product, summed over every label that is not needed later."""
        left, right = self.summed_to({*needed, *other.labels}), other.summed_to({*needed, *self.labels})
        batch = [label for label in left.labels if label in right.labels and label in needed]
        inner = [label for label in left.labels if label in right.labels and label not in needed]
        rows = [label for label in left.labels if label not in right.labels]
        columns = [label for label in right.labels if label not in left.labels]
        if not inner:
            apart = [[label] for label in (*left.labels, *columns)]
            return Factor(left.arranged(*apart) * right.arranged(*apart), [*left.labels, *columns])
        leading = [[label] for label in batch]
        product = left.arranged(*leading, rows, inner).apply(MatMul(), right.arranged(*leading, inner, columns))
        return Factor(product.reshape((*left.extents(batch + rows), *right.extents(columns))), batch + rows + columns)
