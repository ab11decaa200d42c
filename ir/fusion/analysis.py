"""All that is inferred about one sketch. Rules and schedules ask the same questions, so each is answered once."""

from functools import cached_property, lru_cache

from . import placement
from .placement import Form
from .regions import Regions, infer_regions
from .sketch import Sketch
from .stages import Stage, split_into_stages
from .verdict import Refusal, Verdict


class Analysis:
    def __init__(self, sketch: Sketch) -> None:
        self._sketch = sketch

    @cached_property
    def form(self) -> Form:
        return placement.form(self._sketch)

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return split_into_stages(self._sketch)

    @property
    def has_independent_stages(self) -> bool:
        """Whether it is compound, yet no stage reads another."""
        return self.form is Form.COMPOUND and not any(stage.held for stage in self.stages)

    @cached_property
    def regions(self) -> Regions | Verdict:
        return self._infer(streamed=False)

    @cached_property
    def streamed_regions(self) -> Regions | Verdict:
        return self._infer(streamed=True)

    def _infer(self, streamed: bool) -> Regions | Verdict:
        try:
            return infer_regions(self._sketch, self.stages, streamed)
        except Refusal as refusal:
            return refusal.verdict


@lru_cache(maxsize=16)
def analyse(sketch: Sketch) -> Analysis:
    return Analysis(sketch)
