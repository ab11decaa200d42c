"""The parts of planning that only a graph with a host program needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sketchfuse.ir import host
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.graph import Value
from sketchfuse.ir.host import Block, Buffer, HostedGraph
from sketchfuse.ir.types import DType

from ..program import Space
from ..schedule import Job, stored_precision
from ..serial import serial_schedule
from ..view import Storage, View
from .layout import lay_out
from .scheduler import Choice, Scheduler

Kernels = list[tuple[Job, Choice]]
Uses = list[list[Storage]]
"""What is touched at each moment, in order."""


def kernels_by_block(graph: HostedGraph, chosen: Sequence[tuple[Job, Choice]], scheduler: Scheduler) -> list[Kernels]:
    """With those of the serial components, which fusion has not seen."""
    kernels: list[Kernels] = [[] for _ in graph.blocks]
    for job, choice in chosen:
        kernels[graph.block_numbers[job.sketch.outputs[0]]].append((job, choice))
    for block, own in zip(graph.blocks, kernels, strict=True):
        if node := block.serial:
            job, schedule = scheduler.job(Sketch((node,), node.outputs), may_pack=False), serial_schedule(node)
            own.append((job, Choice(schedule, schedule.estimate(job))))
    return kernels


def storages(graph: HostedGraph) -> dict[Buffer, Storage]:
    def storage(buffer: Buffer, space: Space, number: int = 0) -> Storage:
        return Storage(space, max(buffer.capacity, 1) * buffer.dtype.size, number)

    places = (place for block in graph.blocks for place in (*block.sources, *block.destinations))
    found = {place.buffer: storage(place.buffer, Space.ARENA) for place in places}
    for space, buffers in ((Space.INPUT, graph.input_buffers), (Space.OUTPUT, graph.output_buffers)):
        found |= {buffer: storage(buffer, space, number) for number, buffer in enumerate(buffers)}
    return found


def lay_out_block(
    block: Block, jobs: Sequence[Job], buffers: Mapping[Buffer, Storage], precision: DType
) -> dict[Value, View]:
    """As for a model of its own, whose inputs and outputs are then moved to their places."""
    places = {Space.INPUT: block.sources, Space.OUTPUT: block.destinations}

    def moved(view: View) -> View:
        if view.storage.space not in places:
            return view
        place = places[view.storage.space][view.storage.number]
        return replace(view, storage=buffers[place.buffer], offset=view.offset + place.offset)

    return {value: moved(view) for value, view in lay_out(block.graph, jobs, stored_precision(precision)).items()}


def uses(program: Sequence[host.Statement], blocks: Sequence[Uses], buffers: Mapping[Buffer, Storage]) -> Uses:
    """For planning the arena. `blocks` has what the kernels of each block touch."""
    found: Uses = []
    for statement in program:
        match statement:
            case host.Run(block):
                found += blocks[block]
            case host.Read(place=place):
                found.append([buffers[place.buffer]])
            case host.Choose(condition, then, otherwise):
                found += [[buffers[condition.buffer]], *uses((*then, *otherwise), blocks, buffers)]
            case host.Repeat(condition=condition, body=body):
                # The next turn may read any buffer, so all stay for the whole loop.
                inner, shared = uses(body, blocks, buffers), set(buffers.values())
                kept = [storage for moment in inner for storage in moment if storage in shared]
                kept = list(dict.fromkeys([*kept, *([buffers[condition.buffer]] if condition else [])]))
                found += [kept, *inner, kept]
    return found
