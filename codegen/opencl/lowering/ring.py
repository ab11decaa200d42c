"""Runs the steps of products on tensor cores over a ring of buffers. While one is in use, the others fill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sketchfuse.ir import index
from sketchfuse.ir.index import Dimension, Index

from .operands import Operand
from .sharing import guarded
from .warps import WarpBlock

Work = Callable[[Index, Index], None]
"""Given a step, and where its blocks start."""


@dataclass(frozen=True)
class Source:
    operand: Operand
    locate: Callable[[Index], tuple[WarpBlock, Index]]
    """Gives, for a step of the ring, the block and the step within that."""


class Ring:
    """Call `fill`, then do whatever can overlap with the first copies, and then call `run`."""

    def __init__(self, sources: Sequence[Source], steps: Dimension) -> None:
        first = sources[0].operand
        self.code, self.function, self.config = first.code, first.function, first.config
        self.sources, self.steps = sources, steps
        self.size = sum(source.operand.size for source in sources)
        """Of one buffer, in cells."""
        self.has_room_for_all = index.at_most(steps, self.config.buffers)
        self.ahead = index.largest(steps) if self.has_room_for_all else self.config.buffers - 1
        """How many steps are fetched before the first is used."""

    def fill(self) -> None:
        code, ahead = self.code, self.ahead
        # In a stretch, weights can be on their way while other groups finish the step before.
        weights = [source for source in self.sources if source.operand.is_constant and source.operand.is_copy]
        early = [] if self.function.has_entered else weights
        with code.loop("ahead", ahead) as step, guarded(code, step, self.steps) as inside:
            self._fetch(early, inside, inside * self.size)
        self.function.enter()
        with code.loop("ahead", ahead, unroll=ahead <= 2) as step:
            with guarded(code, step, self.steps) as inside:
                self._fetch([source for source in self.sources if source not in early], inside, inside * self.size)
                self._put(inside * self.size)
            self.function.nvidia.commit_copies()

    def run(self, work: Work, before_fetching: Work | None = None, peels_last: bool = False) -> None:
        """Each step has one barrier, then starts a later step's fetches, and then does its `work`."""
        if self.has_room_for_all:
            self._wait(pending=0)
        whole = self.steps - 1 if peels_last else self.steps
        with self.code.loop("step", whole) as step:
            self._step(step, work, before_fetching)
        if peels_last:
            self._step(whole, work, before_fetching)

    def _step(self, step: Index, work: Work, before_fetching: Work | None) -> None:
        code, following, refills = self.code, step + self.ahead, not self.has_room_for_all
        start, free = self._buffer_of(step), self._buffer_of(following)
        if refills:
            self._wait(pending=self.ahead - 1)
        if before_fetching:
            before_fetching(step, start)
        if refills:
            with guarded(code, following, self.steps) as later:
                if not index.at_most(self.steps, later):
                    self._fetch(self.sources, later, free)
            self.function.nvidia.commit_copies()
        work(step, start)
        if refills and not all(source.operand.is_copy for source in self.sources):
            with guarded(code, following, self.steps):
                self._put(free)

    def _buffer_of(self, step: Index) -> Index:
        return self.code.in_range(step % self.config.buffers, self.config.buffers) * self.size

    def _fetch(self, sources: Sequence[Source], step: Index, start: Index) -> None:
        """Copies go first, since nothing waits for them here."""
        for source in sorted(sources, key=lambda source: not source.operand.is_copy):
            source.operand.fetch(*source.locate(step), start)

    def _put(self, start: Index) -> None:
        for source in self.sources:
            source.operand.put(start)

    def _wait(self, pending: int) -> None:
        """Until the copies of all but so many steps have arrived, for the whole work-group."""
        self.function.nvidia.await_copies(pending)
        if self.config.wgmma:
            self.function.nvidia.publish_copies()
        self.code.barrier()
