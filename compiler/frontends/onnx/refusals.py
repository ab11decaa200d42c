"""What a model needs that cannot be compiled, gathered into one message."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sketchfuse.ir.errors import UserError

_KINDS = {
    "GGUF's block formats are not supported; use DequantizeLinear or MatMulNBits": "DequantizePacked",
    "strings are not supported": "StringConcat StringNormalizer StringSplit RegexFullMatch TfIdfVectorizer",
}
REASONS = {operator: reason for reason, operators in _KINDS.items() for operator in operators.split()}
"""Why each of ONNX's operators that is refused by kind is refused."""

DOMAIN_REASONS = {
    "ai.onnx.ml": "the classical machine learning of ai.onnx.ml is not supported",
    "ai.onnx.training": "training is not supported; export the model in evaluation mode",
    "ai.onnx.preview.training": "training is not supported; export the model in evaluation mode",
}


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
    """Lists every refusal: one line for each operator and reason, with its count and first place. `notes` follow."""

    def __init__(self, refusals: Sequence[Refusal], notes: Sequence[str] = ()) -> None:
        self.refusals = tuple(refusals)
        groups: dict[tuple[str, str], list[Refusal]] = {}
        for refusal in refusals:
            groups.setdefault((refusal.what, refusal.reason), []).append(refusal)
        lines = ["the model uses what sketchfuse cannot compile:"]
        for (what, reason), group in groups.items():
            count = "1, at" if len(group) == 1 else f"{len(group)}, first at"
            lines.append(f"  {what if what.isprintable() else ascii(what)} ({count} {group[0].place}): {reason}")
        super().__init__("\n".join((*lines, *notes)))
