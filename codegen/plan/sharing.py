"""Settles on one form for each weight, among the variants of a package."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..step import Step
from .forms import Form, Forms, Key, bytes_apart, demands_on, forms_of, weights_of
from .planner import Plan
from .scheduler import Choice, Scheduler

AFFORDABLE = 1.05
"""How many times slower a kernel may become for a form that its variant is free to refuse."""
UNFUSING = 3
"""How many times slower a kernel is taken to become if no config of it reads a form, so that it must be taken apart."""


def common_forms(plans: Sequence[Plan], scheduler: Scheduler) -> Forms:
    """Of the forms that the variants chose alone, those that slow them least, each in proportion to its time."""
    readers: defaultdict[Key, list[tuple[Step, float]]] = defaultdict(list)
    offers: defaultdict[Key, dict[Form, None]] = defaultdict(dict)
    for plan in plans:
        total = sum(step.estimate.seconds for step in plan.steps)
        for step in plan.steps:
            for key, form in forms_of(step.job, step.schedule).items():
                readers[key].append((step, total))
                offers[key][form] = None
    prices: dict[Hashable, float] = {}

    def seconds(step: Step, form: Form) -> float:
        wanted = dict.fromkeys(form.sources, form)
        known = step.sketch.signature, demands_on(step.job, wanted)
        if known not in prices:
            choice = replace(scheduler, forms=wanted).choose(step.job)
            if isinstance(choice, Choice) and not choice.penalty:
                prices[known] = choice.seconds
            else:
                # Any kernel can be taken apart, but weights that one packs together need not be siblings in another.
                prices[known] = step.estimate.seconds * UNFUSING ** len(form.sources)
        return prices[known]

    def slowdown(form: Form) -> float:
        steps = dict(reader for key in form.sources for reader in readers[key])
        return sum((seconds(step, form) - step.estimate.seconds) / total for step, total in steps.items())

    settled: dict[Key, Form] = {}
    for offered in offers.values():
        if free := [form for form in offered if settled.keys().isdisjoint(form.sources)]:
            best = min(free, key=slowdown) if len(free) > 1 else free[0]
            settled |= dict.fromkeys(best.sources, best)
    return settled


def affordable(plan: Plan, forms: Forms, scheduler: Scheduler) -> Forms:
    """Those of the forms that would hardly slow the kernels that read them."""
    held, kept = replace(scheduler, forms=forms), dict[Key, Form]()
    for step in plan.steps:
        choice = held.choose(step.job) if weights_of(step.job) else None
        if isinstance(choice, Choice) and choice.price <= AFFORDABLE * step.estimate.seconds:
            kept |= {key: forms[key] for key in weights_of(step.job).values() if key in forms}
    return kept


def keeps_to(plan: Plan, forms: Forms) -> bool:
    return not any(bytes_apart(step.job, step.schedule, forms) for step in plan.steps)
