"""Runs a search on this machine, within a budget."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sketchfuse.ir.graph import Graph
from sketchfuse.ir.types import Array
from sketchfuse.runtime import measuring

from ..driver import api
from ..driver.loading import LoadOptions
from ..driver.options import Options
from ..overrides.tuning_log import Log, write_log
from ..system.wording import counted
from .building import TrialBuilder
from .search import Search, Trial
from .space import Space

MOST_CONFIRMATIONS = 3
"""Each after the first leaves out the changes that did not gain again."""
_TRIALS_IN_RESERVE = 3
"""A trial starts only if there is time for it and for confirming."""


@dataclass(frozen=True)
class Limits:
    seconds: float
    trials: float
    """For each variant. Confirming is not counted."""


class Session:
    """Holds the log, and writes it whole after every trial."""

    def __init__(
        self,
        graphs: Sequence[Graph],
        options: Options,
        log: Log,
        path: Path,
        progress: api.Progress,
        notify: Callable[[str], None],
    ) -> None:
        self.log, self._path, self.options = log, path, options
        self.progress, self._notify = progress, notify
        self.searches = [
            Search(Space(graph, target, options.settings.fitted_to(graph, target)))
            for graph, target in itertools.product(graphs, options.targets)
        ]

    def tune(self, inputs: Callable[[Graph], Mapping[str, Array]], limits: Limits, loading: LoadOptions) -> None:
        self.save(self.log)
        for search, deadline in self.turns(limits):
            with tempfile.TemporaryDirectory(prefix="sketchfuse-") as name:
                builder = TrialBuilder(search, self.options, inputs(search.space.graph), Path(name), "model")
                run = partial(self._run, builder, loading)
                self._search(search, run, deadline, limits.trials, builder.build_seconds)

    def _run(self, builder: TrialBuilder, loading: LoadOptions, trial: Trial) -> None:
        search, built = builder.search, builder.build(trial, "trial")
        if isinstance(built, str):
            self.fail(search, trial, built)
            return
        device = None if loading.device is None else str(loading.device)
        result = measuring.measure(builder.folder, built.request, loading.threads, device)
        self.save(search.with_result(self.log, trial, built.plan, result))
        self._notify(f"{_name(trial)}: {result.get('failure') or _outcome(search, self.log, result, trial)}")

    def _search(
        self, search: Search, run: Callable[[Trial], None], deadline: float, most: float, trial_seconds: float
    ) -> None:
        start = time.monotonic()

        def step(trial: Trial, stage: str) -> None:
            self.progress(stage, round(time.monotonic() - start), max(round(deadline - start), 1))
            run(trial)

        # This finds the large kernels, and whether earlier choices still win on this machine and compiler.
        step(Trial.confirming(search.adopted(self.log)), "Measuring the model")
        done, searching = 0, time.monotonic()
        while done < most and time.monotonic() + _TRIALS_IN_RESERVE * trial_seconds < deadline:
            if (trial := search.next_trial(self.log)) is None:
                self._notify("Nothing is left to try.")
                break
            done += 1
            step(trial, f"Trial {done}")
            trial_seconds = (time.monotonic() - searching) / done
        if not done and most and search.next_trial(self.log):
            self._notify(f"The budget leaves no time for a trial, which takes over {trial_seconds:.0f} s; raise it.")
        changes = search.winners(self.log)
        for _ in range(MOST_CONFIRMATIONS):
            if not changes or changes == search.adopted(self.log):
                break
            step(Trial.confirming(changes), "Confirming")
            survivors = search.survivors(self.log, changes)
            if survivors == changes or time.monotonic() + trial_seconds > deadline:
                break
            changes = survivors

    def turns(self, limits: Limits) -> Iterator[tuple[Search, float]]:
        """Each variant, with a deadline that gives it an even share of the time left."""
        end = time.monotonic() + limits.seconds
        for number, search in enumerate(self.searches):
            if len(self.searches) > 1:
                self._notify(f"Variant {number + 1} of {len(self.searches)}: {search.space.title}")
            self.progress("Building the untuned model", 0, 1)
            now = time.monotonic()
            yield search, now + (end - now) / (len(self.searches) - number)

    def fail(self, search: Search, trial: Trial, failure: str) -> None:
        self.save(search.with_failure(self.log, trial, failure))
        self._notify(f"{_name(trial)}: {failure}")

    def save(self, log: Log) -> None:
        write_log(self._path, log)
        self.log = log


def _name(trial: Trial) -> str:
    if not trial.varied:
        return "Untuned"
    return f"{'Confirming' if trial.confirms else 'Trying'} {counted(len(trial.varied), 'change')}"


def _outcome(search: Search, log: Log, result: Mapping[str, Any], trial: Trial) -> str:
    untuned, measured = (statistics.median(result[side]["whole"]) * 1e3 for side in ("untuned", "trial"))
    if not trial.varied:
        return f"{untuned:.3f} ms on {result['machine']}"
    if trial.confirms:
        verdict = "kept" if search.adopted(log) == trial.changes else "not kept"
        return f"{measured:.3f} ms against {untuned:.3f} ms untuned, {verdict}"
    return f"{len(search.winners(log))} promising so far"
