"""What is worth measuring: the best-ranked configs, their neighbours, and the close fusion choices."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple, TypeAlias

from sketchfuse.codegen.plan.scheduler import Choice, Scheduler
from sketchfuse.codegen.schedule import Job, Schedule

from ..fusion.grouping import Grouping, Proposal
from ..overrides.imposed import components_of
from ..overrides.tuned import open_proposals
from ..overrides.tuning_keys import FUSION, Site, site_of, summary
from ..overrides.tuning_log import Config

MOST_ESTIMATE = 2.0
"""A config is not tried if its estimate is more than this many times the best."""
MOST_RANKED = 12
CLOSE = 0.25
"""A merge is close if its estimated saving or loss is under this share of its parts' time."""

_FACTORS = (2, 1 / 2, 3 / 2, 2 / 3, 4 / 3, 3 / 4)
_LARGEST_STEPPED = 8
"""Up to this, numbers also move by one."""

Words: TypeAlias = Mapping[tuple[str, str], Collection[str]]
"""By template and field, the texts that the field is known to take."""


def ranked(job: Job, scheduler: Scheduler) -> list[Choice]:
    """The heuristic's choice, then the best of each other template, then the rest by their estimates."""
    chosen, cheapest_first = scheduler.choose(job), scheduler.rank(job)
    assert isinstance(chosen, Choice)
    assert isinstance(cheapest_first, list)
    # The choice is not the cheapest where that would need a second copy of a weight.
    choices = [chosen, *(choice for choice in cheapest_first if choice.schedule != chosen.schedule)]
    leaders = {choice.schedule.name: choice for choice in reversed(choices)}.values()
    return sorted(dict.fromkeys(choices), key=lambda choice: choice not in leaders)


def words_in(schedules: Iterable[Schedule]) -> Words:
    found: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for schedule in schedules:
        for name, value in asdict(schedule).items():
            items = value if isinstance(value, tuple) else (value,)
            found[schedule.name, name] |= dict.fromkeys(item for item in items if isinstance(item, str))
    return found


def neighbours(schedule: Schedule, words: Words) -> Iterator[tuple[str, Schedule]]:
    """Configs that differ in one field, with that field's name. Their template may not support them."""
    for name, value in asdict(schedule).items():
        for other in dict.fromkeys(_near(value, words.get((schedule.name, name), ()))):
            if other != value:
                yield name, replace(schedule, **{name: other})


def _near(value: Any, words: Collection[str]) -> Iterator[Any]:
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        steps = (value + 1, value - 1) if value <= _LARGEST_STEPPED else ()
        scaled = [value * factor for factor in _FACTORS]
        exact = (round(number) for number in scaled if abs(number - round(number)) < 1e-9)
        yield from (number for number in (*exact, *steps, value // 2) if number > 0)
    elif isinstance(value, tuple):
        for place, item in enumerate(value):
            yield from ((*value[:place], other, *value[place + 1 :]) for other in _near(item, words))
    else:
        yield from words


def next_config(
    job: Job, scheduler: Scheduler, ranking: Sequence[Choice], best: Schedule, seen: Collection[Config], words: Words
) -> Schedule | None:
    """Takes turns between the ranking and the neighbours of the best config so far. Skips those `seen`."""
    limit = MOST_ESTIMATE * ranking[0].seconds
    listed = [choice.schedule for choice in ranking[:MOST_RANKED] if choice.seconds <= limit]
    listed = [schedule for schedule in listed if Config.of(schedule) not in seen]
    is_turn_of_ranking = len(seen) % 2 == 1
    if listed and (is_turn_of_ranking or listed[0] == ranking[0].schedule):
        return listed[0]
    centre = Config.of(best)
    same = (config for config in seen if config.schedule == centre.schedule)
    moved = Counter(name for config in same for name, _ in set(config.values) - set(centre.values))
    near = [
        # Each field gets its turn, since estimates are blind to some of them.
        (moved[name], seconds, number, neighbour)
        for number, (name, neighbour) in enumerate(neighbours(best, words))
        if Config.of(neighbour) not in seen and (seconds := _estimate(job, neighbour, scheduler)) <= limit
    ]
    return min(near)[-1] if near else next(iter(listed), None)


def _estimate(job: Job, schedule: Schedule, scheduler: Scheduler) -> float:
    try:
        priced = scheduler.price(job, schedule)
    except Exception:  # No template offered this config, so none need have foreseen it.
        return float("inf")
    return priced.seconds if isinstance(priced, Choice) else float("inf")


class Fusion(NamedTuple):
    """The other way to decide a close merge, wherever it occurs in the model."""

    fuse: bool
    about: str
    components: frozenset[str]
    seconds: float


def close_fusions(grouping: Grouping) -> dict[Site, Fusion]:
    """The merges that the policy only just passed over, and those that only just completed a sketch."""
    final = set(grouping.groups)
    made = (proposal for proposal in grouping.proposals if proposal.merged in final)
    choices: list[tuple[Proposal, bool]] = [(proposal, False) for proposal in made]
    choices += [(proposal, True) for proposal in open_proposals(grouping)]
    found: dict[Site, Fusion] = {}
    for proposal, fuse in choices:
        assert proposal.merged
        sketch, seconds = proposal.merged.sketch, sum(part.seconds for part in proposal.parts)
        if abs(proposal.saving) < CLOSE * seconds and _is_in_doubt(proposal):
            site = site_of(FUSION, proposal.merged.job)
            earlier = found.get(site, Fusion(fuse, summary(sketch), frozenset(), 0))
            components = earlier.components.union(components_of(sketch))
            found[site] = earlier._replace(components=components, seconds=earlier.seconds + seconds)
    return found


def _is_in_doubt(proposal: Proposal) -> bool:
    """An elementwise tail saves little beside a large root, but is sure to save it."""
    return proposal.saving <= 0 or any(part.sketch.roots for part in proposal.parts[1:])
