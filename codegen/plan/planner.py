"""The plan: a schedule for each sketch, and the layouts, weight packing and arena that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from sketchfuse.ir import ops
from sketchfuse.ir.errors import CompilerBug
from sketchfuse.ir.fusion.sketch import Sketch, is_literal
from sketchfuse.ir.fusion.verdict import Verdict
from sketchfuse.ir.graph import Graph, Node, Value
from sketchfuse.ir.host import Buffer, HostedGraph
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.types import Array, DType, TensorType

from .. import cost
from ..kernels.block_panels import BlockPanels
from ..opencl.stretches import stretches_of
from ..program import Space, Weight
from ..schedule import Job, stored_precision
from ..step import Step
from ..target import Target
from ..view import Storage, View
from . import hosting
from .arena import plan_arena
from .forms import Forms, recipes
from .layout import dense_view, lay_out
from .scheduler import Choice, Scheduler

SMALLEST_NARROWED = 4096
"""Constants with fewer elements stay float32 under a lower precision: they cost little, and biases matter."""
PACKING_GROWTH = 16
"""Packing may add a few weights together, so a narrowed one must stay finite at this many times its size."""


@dataclass(frozen=True)
class Decision:
    """Why a tensor passes through memory, from the kernel that writes it to one that reads it."""

    value: Value
    producer: Sketch
    consumer: Sketch
    verdict: Verdict


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    """Of components, as it was fused."""
    target: Target
    prepare: tuple[Step, ...]
    """Run once, at load."""
    steps: tuple[Step, ...]
    views: Mapping[Value, View]
    weights: Mapping[Storage, Weight]
    arena: Mapping[Storage, int]
    """Offsets in bytes."""
    workspace_bytes: int
    forms: Forms
    """Of the shared weights, to which the choice of its kernels was held."""
    decisions: tuple[Decision, ...] = ()
    blocks: tuple[range, ...] = ()
    """For a `HostedGraph`: the steps of each block, and where each of its buffers lies."""
    buffers: Mapping[Buffer, Storage] = field(default_factory=dict)

    @property
    def stretches(self) -> list[tuple[Step, ...]]:
        """The runs of steps that share a launch. A host program must be able to stop between any two blocks."""
        return [] if self.blocks else stretches_of(self.steps, self.views)


def make_plan(
    graph: Graph, chosen: Sequence[tuple[Job, Choice]], scheduler: Scheduler, pack_at_load: bool = False
) -> Plan:
    """`chosen` holds the graph's sketches in an order in which they can run."""
    if isinstance(graph, HostedGraph):
        return _make_hosted_plan(graph, chosen, scheduler, pack_at_load)
    views = lay_out(graph, [job for job, _ in chosen], stored_precision(scheduler.precision))
    planner = _Planner(graph, scheduler, pack_at_load, views)
    steps = planner.add_block(chosen)
    return planner.finish(planner.uses(steps))


def _make_hosted_plan(
    graph: HostedGraph, chosen: Sequence[tuple[Job, Choice]], scheduler: Scheduler, pack_at_load: bool
) -> Plan:
    by_block, buffers = hosting.kernels_by_block(graph, chosen, scheduler), hosting.storages(graph)
    views: dict[Value, View] = {}
    for block, kernels in zip(graph.blocks, by_block, strict=True):
        views |= hosting.lay_out_block(block, [job for job, _ in kernels], buffers, scheduler.precision)
    planner = _Planner(graph, scheduler, pack_at_load, views)
    blocks = tuple(planner.add_block(kernels) for kernels in by_block)
    uses = hosting.uses(graph.program, [planner.uses(steps) for steps in blocks], buffers)
    return replace(planner.finish(uses), blocks=blocks, buffers=buffers)


class _Planner:
    def __init__(self, graph: Graph, scheduler: Scheduler, pack_at_load: bool, views: Mapping[Value, View]) -> None:
        self.graph, self.scheduler, self.pack_at_load = graph, scheduler, pack_at_load
        self.views = dict(views)
        self.weights: dict[Storage, Weight] = {}
        self.prepare: list[Step] = []
        self.steps: list[Step] = []

    def add_block(self, chosen: Sequence[tuple[Job, Choice]]) -> range:
        """Gives the positions of the new steps. Some of those may pack operands for the others."""
        first = len(self.steps)
        for job, choice in chosen:
            self._add(job, choice, self.steps)
        return range(first, len(self.steps))

    def uses(self, steps: range) -> hosting.Uses:
        return [[self.views[value].storage for value in self.steps[number].tensors] for number in steps]

    def finish(self, uses: hosting.Uses) -> Plan:
        arena, workspace_bytes = plan_arena(uses)
        return Plan(
            graph=self.graph,
            target=self.scheduler.target,
            prepare=tuple(self.prepare),
            steps=tuple(self.steps),
            views=self.views,
            weights=self.weights,
            arena=arena,
            workspace_bytes=workspace_bytes,
            forms=self.scheduler.forms,
        )

    def _add(self, job: Job, choice: Choice, stage: list[Step]) -> None:
        sketch, packings = job.sketch, recipes(job, choice.schedule)
        packed = tuple(packing.outputs[0] for packing in packings)
        for packing in packings:
            self._pack(packing)
        for value in sketch.inputs:
            if value not in self.views:
                self._add_weight(Sketch((), ()), value, self._stored_type(value, [value]))
        temporaries = tuple(Value("temporary", type) for type in choice.schedule.temporaries(job))
        self.views |= {value: dense_view(value.type, Space.ARENA) for value in temporaries}
        origins = (*sketch.origins, *(name for node in self._concatenations(sketch) for name in node.origins))
        name = f"{choice.schedule.name}_{len(self.prepare) + len(self.steps)}"
        estimate = cost.describe(job, choice.seconds)
        stage.append(Step(name, job, choice.schedule, estimate, tuple(dict.fromkeys(origins)), packed, temporaries))

    def _concatenations(self, sketch: Sketch) -> list[Node]:
        readers = (node for value in sketch.outputs for node in self.graph.readers.get(value, ()))
        return [node for node in readers if isinstance(node.operator, ops.Concat)]

    def _pack(self, packing: Sketch) -> None:
        (value,) = packing.outputs
        has_fixed_shapes = not any(node.is_symbolic for node in packing.nodes)
        is_constant = has_fixed_shapes and all(source.is_constant for source in packing.inputs)
        stored = self._stored_type(value, packing.inputs)
        # Dequantised weights would make the package larger.
        widens = any(isinstance(node.operator, ops.Dequantize) for node in packing.nodes)
        needs_folding = any(isinstance(node.operator, BlockPanels) for node in packing.nodes)
        if needs_folding or (is_constant and not self.pack_at_load and not widens):
            self._add_weight(packing, value, stored)
            return
        self.views[value] = dense_view(stored, Space.PREPARED if is_constant else Space.ARENA)
        job = self.scheduler.job(packing, may_pack=False)
        choice = self.scheduler.choose(job)
        if isinstance(choice, Verdict):
            raise CompilerBug(f"no kernel packs the weights of {', '.join(packing.origins)}: {choice}")
        self._add(job, choice, self.prepare if is_constant else self.steps)

    def _add_weight(self, recipe: Sketch, value: Value, stored: TensorType) -> None:
        self.views[value] = view = dense_view(stored, Space.WEIGHT)
        self.weights[view.storage] = Weight(stored, partial(_fold, recipe.nodes, value, stored.dtype))

    def _stored_type(self, value: Value, sources: Sequence[Value]) -> TensorType:
        precision = stored_precision(self.scheduler.precision)
        if value.dtype != DType.F32 or precision == DType.F32:
            return value.type
        constants = [source.data for source in sources if source.data is not None and not is_literal(source)]
        with np.errstate(over="ignore"):
            fits = all(np.isfinite((np.abs(data).max() * PACKING_GROWTH).astype(precision.numpy)) for data in constants)
        is_large = value.data is None or value.data.size >= SMALLEST_NARROWED
        return TensorType(precision, value.shape) if fits and is_large else value.type


def _fold(nodes: tuple[Node, ...], value: Value, dtype: DType) -> Array:
    return np.asarray(interpret(Graph("weight", (), nodes, {"weight": value}), {})["weight"], dtype.numpy, order="C")
