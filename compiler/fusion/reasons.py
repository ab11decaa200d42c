"""Why a tensor passes through memory, once a policy has finished."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from sketchfuse.codegen.plan.planner import Decision
from sketchfuse.ir.fusion.verdict import Verdict

from .grouping import Group, Grouping, Proposal


def decisions(grouping: Grouping, policy: str) -> Iterator[Decision]:
    # Two kernels may belong together only with a third, as a product does with a softmax and the product after it.
    wider: defaultdict[Group, list[Proposal]] = defaultdict(list)
    for proposal in grouping.proposals:
        if len(proposal.parts) > 2 and grouping.is_current(proposal):
            for part in proposal.parts:
                wider[part].append(proposal)
    for producer, consumer in grouping.edges():
        if producer.is_kernel and consumer.is_kernel:
            larger = [grouping.propose(*own.parts) for own in wider[producer] if consumer in own.parts]
            verdict = _reason(grouping.propose(producer, consumer), larger, policy)
            for value in producer.sketch.outputs:
                if value in consumer.sketch.inputs:
                    yield Decision(value, producer.sketch, consumer.sketch, verdict)


def _reason(pair: Proposal, larger: Sequence[Proposal], policy: str) -> Verdict:
    """That of the merge which came nearest to being made."""
    best = max(filter(None, (pair, *larger)), key=lambda proposal: proposal.saving, default=None)
    if best is None:
        return pair.verdict
    amount = f"{abs(best.saving) * 1e6:.1f} us"
    if best.saving > 0:
        return Verdict("policy", f"legal{_with(best, pair)}, and would save {amount}, but {policy} left it")
    loss = f"fusing{_with(best, pair)} would lose an estimated {amount}"
    forbidden = next((proposal for proposal in larger if proposal.verdict.rule == "disabled"), None)
    if forbidden is not None:
        return Verdict("disabled", f"{forbidden.verdict.reason}{_with(forbidden, pair)}; otherwise {loss}")
    return Verdict("cost", loss)


def _with(proposal: Proposal, pair: Proposal) -> str:
    names = [repr(part.sketch.outputs[-1].name) for part in proposal.parts if part not in pair.parts]
    return f" together with {' and '.join(names)}" if names else ""
