"""The answer of a fusion rule or of a schedule's `supports`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """True when nothing objects. Otherwise it names the rule and gives the reason."""

    rule: str = ""
    reason: str = ""

    def __bool__(self) -> bool:
        return not self.rule

    def __str__(self) -> str:
        return f"{self.reason} (rule {self.rule})" if self.rule else "accepted"


ACCEPTED = Verdict()


class Refusal(Exception):
    """Carries a negative verdict out of an analysis."""

    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(reason)
        self.verdict = Verdict(rule, reason)
