"""What a model needs that cannot be compiled, gathered into one message."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sketchfuse.ir.errors import UserError

_LOOPS = "loops are not supported; export the model with its steps unrolled"
_DATA_DEPENDENT = "its result's shape depends on data; cut the model before it and do this step in the caller"
_RANDOM = "random numbers are not supported; pass them in as an input"
_KINDS = {
    _LOOPS: "Loop Scan LSTM GRU RNN",
    "GGUF's block formats are not supported; use DequantizeLinear or MatMulNBits": "DequantizePacked",
    _DATA_DEPENDENT: "NonZero NonMaxSuppression Unique Compress",
    _RANDOM: "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    "strings are not supported": "StringConcat StringNormalizer StringSplit RegexFullMatch TfIdfVectorizer",
    "sequences and optional values are not supported": "ConcatFromSequence SplitToSequence SequenceAt SequenceMap "
    "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Optional OptionalGetElement "
    "OptionalHasElement",
}
REASONS = {operator: reason for reason, operators in _KINDS.items() for operator in operators.split()}
"""Why each of ONNX's operators that is refused by kind is refused."""


class Unsupported(Exception):
    """One node, or one input, is valid ONNX that cannot be compiled."""

    def __init__(self, reason: str, deciding_inputs: Iterable[str] = ()) -> None:
        super().__init__(reason)
        self.deciding_inputs = tuple(deciding_inputs)
        """The model's inputs whose values decide a shape or an axis here."""


@dataclass(frozen=True)
class Refusal:
    what: str
    place: str
    reason: str
    deciding_inputs: tuple[str, ...] = ()


class UnsupportedModel(UserError):
    """Lists every refusal: one line for each operator and reason, with its count and first place."""

    def __init__(self, refusals: Sequence[Refusal]) -> None:
        self.refusals = tuple(refusals)
        groups: dict[tuple[str, str], list[Refusal]] = {}
        for refusal in refusals:
            groups.setdefault((refusal.what, refusal.reason), []).append(refusal)
        lines = ["the model uses what sketchfuse cannot compile:"]
        for (what, reason), group in groups.items():
            count = "1, at" if len(group) == 1 else f"{len(group)}, first at"
            lines.append(f"  {what if what.isprintable() else ascii(what)} ({count} {group[0].place}): {reason}")
        super().__init__("\n".join(lines))
