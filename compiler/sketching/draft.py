"""A sketch's operators so far, and whether they can be one kernel. Drafts are immutable, so trying costs nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sketchfuse.codegen.plan.scheduler import Scheduler
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.fusion.rules import Rule, judge
from sketchfuse.ir.fusion.sketch import Sketch, is_root
from sketchfuse.ir.fusion.verdict import ACCEPTED, Refusal, Verdict
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.host import HostedGraph
from sketchfuse.ir.operator import Operator

from ..fusion.grouping import Grouping
from ..fusion.kinds import forbid
from ..fusion.policies import Policy, merge_whatever_is_legal
from ..passes.decompose import decompose
from ..passes.rewriting import remove_dead_code
from ..planning import Settings, run_passes


def _merge_all(grouping: Grouping) -> Verdict:
    """Make one kernel of the whole graph. Failing that, make few, and say why."""
    if len(grouping.groups) < 2:
        return ACCEPTED
    whole = grouping.propose(*grouping.groups)
    if whole:
        grouping.merge(whole)
    else:
        merge_whatever_is_legal(grouping)
    return whole.verdict


def _choose(grouping: Grouping) -> None:
    _merge_all(grouping)


AS_SKETCHED = Policy("sketch", _choose)
"""The user has chosen already."""


@dataclass(frozen=True)
class Draft:
    nodes: tuple[Node, ...] = ()
    outputs: Mapping[str, Value] = field(default_factory=dict)
    kernels: int = 0
    """More than one only if the first operator, prologues aside, is several by itself, as Softmax is in ACL."""
    newest: tuple[Value, ...] = ()
    """The results of the latest step, if that was an operator."""

    def with_operator(self, operator: Operator, inputs: Sequence[Value], name: str | None = None) -> Draft:
        builder = Builder()
        builder.add_all(operator, *inputs, names=[name or f"{operator.name}_{len(self.nodes)}"])
        return replace(self, nodes=(*self.nodes, *builder.nodes), newest=builder.nodes[-1].outputs)

    def with_output(self, name: str, value: Value) -> Draft:
        if name in self.outputs:
            raise UserError(f"the sketch already has an output {name!r}; choose another name")
        return replace(self, outputs={**self.outputs, name: value}, newest=())

    def graph(self, also: Sequence[Value] = ()) -> Graph:
        """The operators that lead to the outputs, or to the values in `also`."""
        kept = (*self.outputs.values(), *also)
        used = self._leading_to(kept)
        given = [value for value in dict.fromkeys((*used.readers, *kept)) if value not in used.producers]
        builder = Builder()
        values = {value: builder.input(value.name, value.type) for value in given if value.data is None}
        for value, declared in values.items():
            if declared.name != value.name:
                raise UserError(f"the sketch reads two tensors called {value.name!r}; give each its own name")
        values |= {value: builder.constant(value.data, name=value.name) for value in given if value.data is not None}
        for node in used.nodes:
            names = [value.name for value in node.outputs]
            with builder.origin(names[0]):
                results = builder.add_all(node.operator, *map(values.__getitem__, node.inputs), names=names)
            values |= zip(node.outputs, results, strict=True)
        outputs = {name: values[value] for name, value in self.outputs.items()}
        # No user's name holds a NUL, so these cannot clash with an output's.
        return builder.finish(outputs | {f"\0{values[value].name}": values[value] for value in also}, "sketch")

    def judged(self, rules: Sequence[Rule], settings: Settings, scheduler: Scheduler) -> Draft:
        """This draft with its kernels counted. Raises `Refusal` if its latest step needs one more.

        `rules` judge the operators as written. Then the compiler's own passes and grouping try the components.
        """
        if not (verdict := judge(Sketch(self.nodes, tuple(self.outputs.values())), rules)):
            raise Refusal(verdict.rule, verdict.reason)
        # Any earlier result that is still unread may yet be read, or be dropped, so it need not be stored.
        try:
            return replace(self, kernels=self._kernels(settings, scheduler))
        except Refusal:
            if not (self.newest and self._starts_anew()):
                raise
        # It shares nothing with what is stored, but a later operator may join the two.
        replace(self, outputs={})._kernels(settings, scheduler)
        return self

    def _kernels(self, settings: Settings, scheduler: Scheduler) -> int:
        """How many it takes to store the outputs and the newest results. Raises `Refusal` if that has risen."""
        graph = self.graph(self.newest)
        try:
            if isinstance(graph := run_passes(graph, settings), HostedGraph):
                raise UserError("sorting, scattering and control need several kernels; write the model as a .sf file")
            graph = self._without_prologues(graph)
            grouping = Grouping(graph, scheduler, (forbid(settings.disable), *settings.rules))
        except UserError as error:
            raise Refusal("unsupported", str(error)) from error
        verdict = _merge_all(grouping)
        count = max(len(grouping.groups), 1)
        is_growing = 0 < self.kernels < count
        if is_growing and not (self._follows_only_prologues() and count <= self._kernels_alone(settings, scheduler)):
            raise Refusal(verdict.rule, verdict.reason)
        return count

    def _follows_only_prologues(self) -> bool:
        """Whether the latest step is an operator that reads no root's result, with nothing stored before it.

        It then counts as the first operator, and may take as many kernels as it needs by itself.
        """
        if not self.newest or self.outputs:
            return False
        *earlier, latest = self.nodes
        return not any(map(is_root, decompose(Draft(tuple(earlier)).graph(latest.inputs)).nodes))

    def _kernels_alone(self, settings: Settings, scheduler: Scheduler) -> int:
        """Those of the latest operator, in a sketch of its own."""
        return Draft(self.nodes[-1:], newest=self.newest)._kernels(settings, scheduler)

    def _starts_anew(self) -> bool:
        """Whether something is stored, and the newest results share no operator with it."""
        behind_outputs = self._leading_to(self.outputs.values()).nodes
        return bool(self.outputs) and set(self._leading_to(self.newest).nodes).isdisjoint(behind_outputs)

    def _leading_to(self, values: Iterable[Value]) -> Graph:
        """The nodes that the values depend on, as a graph that declares no inputs."""
        outputs = {str(number): value for number, value in enumerate(values)}
        return remove_dead_code(Graph("sketch", (), self.nodes, outputs))

    def _without_prologues(self, graph: Graph) -> Graph:
        """Leave out unread results that depend on no root: a later operator may compute them as it reads them."""
        rooted = Sketch(graph.nodes, ()).downstream(node.output for node in graph.nodes if is_root(node))
        outputs = {name: value for name, value in graph.outputs.items() if name in self.outputs or value in rooted}
        return remove_dead_code(replace(graph, outputs=outputs)) if outputs else graph
