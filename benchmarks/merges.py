"""Measures how often the cost model picks the faster side of a merge, on a CPU.

A candidate is a legal merge that the `cost` policy priced, counted once for each form and shape. Both of its sides
are built with the model's own layouts, and run after the kernel that comes before them. They differ beyond noise
if their medians are 5% apart and every round of one beats every round of the other. By chance alone that
happens to one candidate in 10 with three rounds, and to one in 126 with five.
"""

import statistics
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import click

from sketchfuse.codegen.build import build_variant
from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import Program
from sketchfuse.compiler.driver.api import read_graphs
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.fusion.kinds import kinds_in
from sketchfuse.compiler.fusion.policies import POLICIES, Policy
from sketchfuse.compiler.planning import Settings, plan_graph
from sketchfuse.compiler.workbench.timing import profile_kernels
from sketchfuse.runtime import load

from . import suite

NOISE = 0.05


@dataclass(frozen=True)
class Candidate:
    parts: tuple[tuple[str, ...], ...]
    """Each part's components, by name."""
    saving: float
    kinds: tuple[str, ...]

    @property
    def names(self):
        return tuple(name for part in self.parts for name in part)


def candidates(graph, target):
    found = {}

    def choose(grouping):
        POLICIES["cost"].choose(grouping)
        for proposal in grouping.proposals:
            if proposal and len(proposal.parts) > 1:
                sketches = [group.sketch for group in (proposal.merged, *proposal.parts)]
                whole, *earlier = map(kinds_in, sketches)
                kinds = tuple(sorted(whole.difference(*earlier) or whole or ["copy"]))
                parts = tuple(tuple(node.output.name for node in group.nodes) for group in proposal.parts)
                found.setdefault(tuple(each.signature for each in sketches), Candidate(parts, proposal.saving, kinds))

    plan_graph(graph, target, Settings(Policy("recording", choose)))
    return list(found.values())


def disjoint_batches(items):
    """Candidates that share no component can be measured in one package."""
    batches = []
    for item in items:
        batch = next((each for each in batches if each[1].isdisjoint(item.names)), None)
        if batch is None:
            batches.append(batch := ([], set()))
        batch[0].append(item)
        batch[1].update(item.names)
    return [members for members, _ in batches]


def _build(graph, target, groups, folder):
    """Write a package of these groups' kernels. Gives the name of each one's kernel, if it could be formed."""

    def choose(grouping):
        nodes = {node.output.name: node for node in grouping.graph.nodes}
        for names in groups:
            if len(names) > 1 and (proposal := grouping.propose(*(grouping.owner(nodes[name]) for name in names))):
                grouping.merge(proposal)

    plan = plan_graph(graph, target, Settings(Policy("candidates", choose)))
    places = {node.output.name: place for place, step in enumerate(plan.steps) for node in step.sketch.nodes}
    formed = {names: places[names[0]] for names in groups if len({places[name] for name in names}) == 1}
    kept = sorted({max(place - back, 0) for place in formed.values() for back in (0, 1)})
    variant = build_variant(replace(plan, steps=tuple(plan.steps[place] for place in kept)), "model")
    write_package(Program("model", {}, (variant,)), folder)
    return {names: plan.steps[place].name for names, place in formed.items()}


def _kernel_seconds(package, inputs, threads):
    """Where an instance's memory happens to lie moves its times by some per cent, so each round loads it anew."""
    with load(package, threads=threads, copy_weights=True) as model:
        return {each["name"]: each["seconds"] for each in profile_kernels(model, inputs, 1)}


def measure(graph, target, inputs, batch, threads, rounds):
    """For each candidate, its fused and its unfused seconds in each round."""
    sides = [[item.names for item in batch], [part for item in batch for part in item.parts]]
    with tempfile.TemporaryDirectory() as folder:
        packages = [Path(folder, name) for name in ("fused", "unfused")]
        fused, unfused = (_build(graph, target, *each) for each in zip(sides, packages, strict=True))
        runs = [[_kernel_seconds(package, inputs, threads) for package in packages] for _ in range(rounds)]
    for item in batch:
        if item.names in fused and all(part in unfused for part in item.parts):
            apart = [sum(times[unfused[part]] for part in item.parts) for _, times in runs]
            yield item, [times[fused[item.names]] for times, _ in runs], apart


def _outcome(item, fused, unfused):
    faster, slower = sorted((fused, unfused), key=statistics.median)
    if max(faster) >= min(slower) or statistics.median(slower) < statistics.median(faster) * (1 + NOISE):
        return "noise"
    return "right" if (item.saving > 0) == (faster is fused) else "wrong"


def _summary(outcomes):
    decided = outcomes["right"] + outcomes["wrong"]
    share = f" ({outcomes['right'] / decided:.0%})" if decided else ""
    return f"{outcomes['right']} right of {decided}{share}, and {outcomes['noise']} within noise"


@click.command(help=__doc__)
@suite.models_argument
@click.option("--threads", default=2, type=click.IntRange(1), show_default=True)
@click.option("--rounds", default=5, type=click.IntRange(2), show_default=True)
def main(models, threads, rounds):
    by_kind, in_all = {}, Counter()
    for name in suite.names_of(models):
        case = suite.case(name)
        options = Options(shapes=case.shapes)
        (graph,), (target,) = read_graphs(case.path, options), options.targets
        outcomes = Counter()
        for batch in disjoint_batches(candidates(graph, target)):
            for item, fused, unfused in measure(graph, target, case.inputs, batch, threads, rounds):
                outcome = _outcome(item, fused, unfused)
                outcomes[outcome] += 1
                for kind in item.kinds:
                    by_kind.setdefault(kind, Counter())[outcome] += 1
                if outcome == "wrong":
                    saved = statistics.median(unfused) - statistics.median(fused)
                    savings = f"estimated to save {item.saving * 1e6:.1f} us, saved {saved * 1e6:.1f}"
                    parts = " | ".join(map(" ".join, item.parts))
                    click.echo(f"  wrong: {' and '.join(item.kinds)} of {parts}: {savings}")
        click.echo(f"{name}: {_summary(outcomes)}")
        in_all += outcomes
    click.echo()
    for kind, outcomes in sorted(by_kind.items()):
        click.echo(f"{kind}: {_summary(outcomes)}")
    click.echo(f"In all: {_summary(in_all)}")


if __name__ == "__main__":
    main()
