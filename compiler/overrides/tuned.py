"""Makes planning follow a log's choices, and says which of them a compilation had no use for."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.plan.scheduler import Scheduler
from sketchfuse.codegen.schedule import Job, Schedule
from sketchfuse.codegen.target import Target
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict

from ..fusion.grouping import Grouping, Proposal
from ..fusion.policies import POLICIES
from ..planning import Settings, fuse, make_scheduler, scheduler_of
from .format1.configs import migrated_schedule
from .imposed import PlanEntry
from .tuning_keys import FUSION, SKETCH, Site, site_of
from .tuning_log import Changes, Config, Log

RULE = "tuning"
_MOST_LISTED = 5


class TuningWarning(UserWarning):
    """Some of a tuning log's choices do not apply."""


def tuned(settings: Settings, target: Target, changes: Changes) -> Settings:
    """A plan file's schedules outrank the changes, and only the policy `cost` takes their fusion choices."""
    scheduler = make_scheduler(target, settings)

    def schedule(job: Job) -> Schedule | None:
        if settings.schedules and (forced := settings.schedules(job)):
            return forced
        found = usable_schedule(changes.get(site_of(SKETCH, job)), job, scheduler)
        return found if isinstance(found, Schedule) else None

    def keep_apart(sketch: Sketch) -> Verdict:
        if changes.get(site_of(FUSION, scheduler.job(sketch))) is False:
            return Verdict(RULE, "the tuning log found these faster apart")
        return ACCEPTED

    def choose(grouping: Grouping) -> None:
        settings.fusion.choose(grouping)
        for passed_over in list(open_proposals(grouping)):
            assert passed_over.merged
            is_wanted = changes.get(site_of(FUSION, passed_over.merged.job)) is True
            if is_wanted and grouping.is_current(passed_over) and (proposal := grouping.propose(*passed_over.parts)):
                grouping.merge(proposal)

    result = replace(settings, schedules=schedule)
    if not takes_fusion_choices(settings) or all(site.kind != FUSION for site in changes):
        return result
    return replace(result, fusion=replace(settings.fusion, choose=choose, rules=(*settings.fusion.rules, keep_apart)))


def takes_fusion_choices(settings: Settings) -> bool:
    return settings.fusion == POLICIES["cost"]


def open_proposals(grouping: Grouping) -> Iterator[Proposal]:
    """The legal merges that the policy priced and could still make."""
    for proposal in grouping.proposals:
        if proposal and len(proposal.parts) > 1 and grouping.is_current(proposal) and grouping.propose(*proposal.parts):
            yield proposal


def usable_schedule(option: object, job: Job, scheduler: Scheduler) -> Schedule | str | None:
    """The schedule, or why it cannot be had."""
    if not isinstance(option, Config):
        return None
    entry = PlanEntry("its schedule", (), option.schedule, option.table)
    try:
        found = migrated_schedule(entry, job, scheduler)
    except UserError as error:
        return str(error)
    return entry.broken(found) if isinstance(found, Verdict) else found


def unused_choices(log: Log, plans: Iterable[Plan], settings: Settings) -> list[str]:
    """`settings` are those without the log. Gives a line for each reason."""
    choices = log.choices
    used: set[Site] = set()
    targets, broken = set(), {}
    for plan in plans:
        scheduler = make_scheduler(plan.target, settings)
        for step in plan.steps:
            site = site_of(SKETCH, step.job)
            targets.add(site.target)
            found = usable_schedule(choices.get(site), step.job, scheduler)
            if found == step.schedule:
                used.add(site)
            elif found is not None:
                broken[site] = found if isinstance(found, str) else "the plan file names another schedule"
            if choices.get(fusion := site._replace(kind=FUSION)) is True:
                used.add(fusion)
        if takes_fusion_choices(settings) and False in choices.values():
            used |= _kept_apart(plan, settings, choices)
    unused = [site for site in choices if site not in used]
    lines = [f"{log[site].about} (key {site.key}): {broken[site]}" for site in unused if site in broken]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"{len(lines) - _MOST_LISTED} more whose schedule cannot be used"]
    reasons = Counter(_reason(site, targets, settings) for site in unused if site not in broken)
    return lines + [f"{count} of {len(choices)} choices: {reason}" for reason, count in reasons.items()]


def _kept_apart(plan: Plan, settings: Settings, choices: Changes) -> set[Site]:
    """A refused merge leaves no trace in a plan, so this fuses again and watches."""
    met: set[Site] = set()
    scheduler = scheduler_of(plan, settings)

    def watch(sketch: Sketch) -> Verdict:
        met.add(site_of(FUSION, scheduler.job(sketch)))
        return ACCEPTED

    fuse(plan.graph, scheduler, tuned(settings, plan.target, choices), watch)
    return {site for site in met if choices.get(site) is False}


def _reason(site: Site, targets: set[str], settings: Settings) -> str:
    if site.target not in targets:
        return f"tuned for {site.target}, not for {' or '.join(sorted(targets))}"
    if site.kind == FUSION and not takes_fusion_choices(settings):
        return "only --fusion cost takes fusion choices"
    return "the model has no such sketch with these shapes and options"
