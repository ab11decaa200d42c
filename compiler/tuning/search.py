"""Decides the next trial from the log alone, and enters its result. A run can therefore stop, or move, anywhere."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.schedule import Schedule

from ..overrides.tuned import usable_schedule
from ..overrides.tuning_keys import FUSION, Site, summary
from ..overrides.tuning_log import Attempt, Changes, Config, Confirmation, Entry, Log, Option, as_stored
from . import candidates
from .space import Kernel, Space, Tunable, kernels_of

GAIN = 0.97
"""A change must bring its kernels under this share of their time."""
WHOLE_GAIN = 0.99
ROUNDS_WON = 0.75
"""A set of changes must bring the whole model under `WHOLE_GAIN` of its time, and win this share of the rounds."""
SMALLEST_SHARE = 0.01
"""Sketches under this share of the largest one still being searched wait for their turn."""
NOISE = 1.02
"""A winning set of changes replaces the adopted one unless it takes over this many times as long."""


class Trial(NamedTuple):
    changes: Changes
    varied: tuple[Site, ...]
    """The changes on trial. Any others are fusion choices that have won already."""
    confirms: bool = False
    """Whether the log is to take these changes, should the whole model be faster with them."""

    @staticmethod
    def confirming(changes: Changes) -> "Trial":
        return Trial(changes, tuple(changes), confirms=True)


@dataclass(frozen=True)
class Search:
    space: Space

    def sites(self, log: Log) -> list[Site]:
        """Those of the log that concern this variant."""
        found = {
            *self.space.fusions,
            *self.space.sketches({}),
            *self.space.sketches(self._fusion_winners(log)),
            *self.adopted(log),
        }
        return [site for site in log.entries if site in found]

    def adopted(self, log: Log) -> dict[Site, Option]:
        """The log's choices that concern this variant."""
        fusions = {site: option for site, option in log.choices.items() if site in self.space.merges}
        sketches = self.space.sketches(fusions)
        return fusions | {site: option for site, option in log.choices.items() if site in sketches}

    def winners(self, log: Log) -> dict[Site, Option]:
        """The changes that have measured best, each by itself."""
        found = self._fusion_winners(log)
        for site, sketch in self.space.sketches(found).items():
            if (best := self._best(log[site], sketch)) != sketch.default:
                found[site] = best
        return found

    def survivors(self, log: Log, changes: Changes) -> dict[Site, Option]:
        """Those of the changes that still gain."""
        found = {site: option for site, option in self._fusion_winners(log).items() if site in changes}
        for site, sketch in self.space.sketches(found).items():
            if site in changes and log[site].score(changes[site]) < GAIN * log[site].score(sketch.default):
                found[site] = changes[site]
        return found

    def next_trial(self, log: Log, waiting: Collection[Trial] = ()) -> Trial | None:
        """`waiting` are trials whose results are not in the log yet. None when there is nothing left to try."""
        pending = {(site, trial.changes[site]) for trial in waiting if not trial.confirms for site in trial.varied}
        fusions = self._fusion_winners(log)
        sketches = self.space.sketches(fusions)
        sizes = {site: _seconds(log[site], sketch.estimated) for site, sketch in sketches.items()}
        largest_first = sorted(sketches, key=sizes.__getitem__, reverse=True)
        if changes := _suspects(log, self.space.fusions, pending) or self._due_fusions(log, pending):
            return Trial(changes, tuple(changes))
        changes = _suspects(log, largest_first, pending)
        if not changes:
            words = candidates.words_in(choice.schedule for sketch in sketches.values() for choice in sketch.ranking)
            for site in largest_first:
                if changes and sizes[site] < SMALLEST_SHARE * sizes[next(iter(changes))]:
                    break
                seen = [option for other, option in pending if other == site]
                if schedule := self._next_config(log[site], site, sketches[site], seen, words):
                    changes[site] = Config.of(schedule)
        return Trial(fusions | changes, tuple(changes)) if changes else None

    def with_failure(self, log: Log, trial: Trial, failure: str, machine: str = "") -> Log:
        attempts = {
            site: Attempt(trial.changes[site], failure=failure, among=len(trial.varied)) for site in trial.varied
        }
        log = self._entered(log, trial, attempts, machine)
        return self._adopting(log, {}, None) if trial.confirms and trial.changes == self.adopted(log) else log

    def with_result(self, log: Log, trial: Trial, plan: Plan, result: Mapping[str, Any]) -> Log:
        """`result` is what `runtime.measuring.measure` gave for the trial's `plan`."""
        machine = result["machine"]
        log = self._on_machine(log, trial, machine)
        if "failure" in result:
            return self.with_failure(log, trial, result["failure"], machine)
        before, after = self.space.kernels, kernels_of(plan)

        def attempt(option: Option, own: Sequence[Kernel], side: str, region: Collection[str]) -> Attempt:
            untuned = _rounds(result["untuned"], (kernel for kernel in before if kernel.components <= set(region)))
            ratio = np.median(_rounds(result[side], own) / untuned)
            estimated, seconds = sum(kernel.step.estimate.seconds for kernel in own), np.median(untuned)
            return Attempt(option, as_stored(estimated), as_stored(ratio * seconds), as_stored(seconds))

        defaults = {}
        for site, sketch in self.space.sketches({}).items():
            if log[site].default is None:
                own = [kernel for kernel in before if kernel.site == site]
                defaults[site] = attempt(sketch.default, own, "untuned", _components(own))
        log = self._entered(log, Trial({}, ()), defaults, machine)
        attempts = {}
        for site in trial.varied:
            own = [kernel for kernel in after if kernel.site == site]
            region = _region(self.space.merges[site] if site.kind == FUSION else _components(own), (*before, *after))
            own = own or [kernel for kernel in after if kernel.components <= region]
            attempts[site] = attempt(trial.changes[site], own, "trial", region)
        log = self._entered(log, trial, attempts, machine)
        return self._judged(log, trial, result) if trial.confirms else log

    def _apart_from_each_other(self, sites: Iterable[Site]) -> dict[Site, Option]:
        """Each of these fusion choices that shares no kernel with an earlier one."""
        found: dict[Site, Option] = {}
        taken: set[str] = set()
        for site in sites:
            if taken.isdisjoint(self.space.fusions[site].components):
                found[site] = self.space.fusions[site].fuse
                taken |= self.space.fusions[site].components
        return found

    def _fusion_winners(self, log: Log) -> dict[Site, Option]:
        scores = {site: log[site].score(fusion.fuse) for site, fusion in self.space.fusions.items()}
        return self._apart_from_each_other(
            sorted((site for site in scores if scores[site] < GAIN), key=scores.__getitem__)
        )

    def _due_fusions(self, log: Log, pending: Collection[tuple[Site, Option]]) -> dict[Site, Option]:
        """A win is measured twice, since the search for configs builds on it."""
        return self._apart_from_each_other(
            site
            for site, fusion in self.space.fusions.items()
            if (site, fusion.fuse) not in pending
            and len(log[site].attempts(fusion.fuse)) < (2 if log[site].score(fusion.fuse) < GAIN else 1)
        )

    def _best(self, entry: Entry, sketch: Tunable) -> Option:
        if entry.default != sketch.default:
            return sketch.default
        best = min((attempt.option for attempt in entry.tried), key=entry.score)
        return best if entry.score(best) < GAIN * entry.score(sketch.default) else sketch.default

    def _next_config(
        self, entry: Entry, site: Site, sketch: Tunable, pending: Collection[Option], words: candidates.Words
    ) -> Schedule | None:
        seen = {
            option for option in (*pending, *(attempt.option for attempt in entry.tried)) if isinstance(option, Config)
        }
        if site in self.space.sketches({}):
            seen.add(sketch.default)  # Every trial measures it, in the untuned package.
        best = self._best(entry, sketch)
        assert isinstance(best, Config)
        centre = usable_schedule(best, sketch.job, self.space.scheduler)
        if not isinstance(centre, Schedule):
            centre = sketch.ranking[0].schedule
        elif best != sketch.default and best not in pending and len(entry.attempts(best)) == 1:
            return centre  # A win is measured twice, or the search would circle around a lucky config.
        return candidates.next_config(sketch.job, self.space.scheduler, sketch.ranking, centre, seen, words)

    def _on_machine(self, log: Log, trial: Trial, machine: str) -> Log:
        """Forgets measurements that were taken elsewhere, or against a default that the heuristic no longer picks."""
        sketches = self.space.sketches({}) | self.space.sketches(trial.changes)
        entries = {}
        for site in (*self.space.fusions, *trial.changes, *sketches):
            entry = log[site]
            is_stale = site in sketches and entry.default not in (None, sketches[site].default)
            tried = () if is_stale or entry.machine not in ("", machine) else entry.tried
            entries[site] = replace(entry, machine=machine, tried=tried)
        return log.updated(entries)

    def _entered(self, log: Log, trial: Trial, attempts: Mapping[Site, Attempt], machine: str) -> Log:
        sketches = self.space.sketches(trial.changes)
        entries = {}
        for site, attempt in attempts.items():
            entry, about = log[site], log[site].about
            if site in self.space.fusions or site in sketches:
                about = self.space.fusions[site].about if site.kind == FUSION else summary(sketches[site].job.sketch)
            entries[site] = replace(entry, about=about, machine=machine or entry.machine, tried=(*entry.tried, attempt))
        return log.updated(entries)

    def _judged(self, log: Log, trial: Trial, result: Mapping[str, Any]) -> Log:
        """Takes a trial's changes if the whole model wins with them, and drops the log's own if it does not."""
        ratios = np.divide(result["trial"]["whole"], result["untuned"]["whole"])
        ratio, untuned = float(np.median(ratios)), statistics.median(result["untuned"]["whole"])
        wins = bool(trial.changes) and ratio < WHOLE_GAIN and np.mean(ratios < 1) >= ROUNDS_WON
        confirmation = Confirmation(self.space.title, result["machine"], ratio * untuned, untuned)
        adopted, standing = self.adopted(log), log.confirmed.get(self.space.identity)
        if trial.changes == adopted:
            return self._adopting(log, adopted, confirmation) if wins else self._adopting(log, {}, None)
        if wins and not (adopted and standing and ratio * standing.untuned > NOISE * standing.measured):
            return self._adopting(log, trial.changes, confirmation)
        return log

    def _adopting(self, log: Log, changes: Changes, confirmation: Confirmation | None) -> Log:
        sites = {*self.adopted(log), *changes, *(site for site in self.space.sketches(changes) if site in log.entries)}
        log = log.updated({site: replace(log[site], chosen=changes.get(site)) for site in sorted(sites)})
        others = {plan: other for plan, other in log.confirmed.items() if plan != self.space.identity}
        return replace(log, confirmed=others | ({self.space.identity: confirmation} if confirmation else {}))


def _suspects(log: Log, sites: Iterable[Site], pending: Collection[tuple[Site, Option]]) -> dict[Site, Option]:
    """Half of the smallest set of changes that failed together. Halving again and again isolates the culprit."""
    by_size: defaultdict[int, dict[Site, Option]] = defaultdict(dict)
    for site in sites:
        for option, last in {attempt.option: attempt for attempt in log[site].tried}.items():
            if last.failure and last.among > 1 and (site, option) not in pending:
                by_size[last.among][site] = option
    size = min(by_size, default=0)
    return dict(list(by_size[size].items())[: (size + 1) // 2])


def _seconds(entry: Entry, estimated: float) -> float:
    return next((attempt.measured for attempt in entry.tried if not attempt.failure), estimated)


def _components(kernels: Iterable[Kernel]) -> set[str]:
    return {name for kernel in kernels for name in kernel.components}


def _region(components: Iterable[str], kernels: Sequence[Kernel]) -> set[str]:
    """The least set that holds these components and cuts through none of the kernels."""
    region = set(components)
    while grown := _components(kernel for kernel in kernels if not region.isdisjoint(kernel.components)) - region:
        region |= grown
    return region


def _rounds(side: Mapping[str, Any], kernels: Iterable[Kernel]) -> Any:
    """The kernels' seconds in each round. A clock may be too coarse to show any."""
    times = [side["kernels"][name] for kernel in kernels for name in kernel.names]
    return np.maximum(np.sum(times, axis=0), 1e-9)
