"""Joins runs of brief kernels into *stretches*, each of which takes one launch.

A variant has one kernel for all its stretches. Each launch that it replaces is a *step*, and each distinct function a
*part*. `stretch.cl` has the protocol between work-groups, and the runtime's `opencl_stretches.c` lists the steps.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import groupby
from pathlib import Path
from string import Template

from sketchfuse.ir import index
from sketchfuse.ir.graph import Value
from sketchfuse.ir.index import Symbol

from ..program import Kernel, OpenClLaunch, OpenClSource, Space
from ..step import Step
from ..target.device import DeviceProfile
from ..view import Storage, View
from .limits import INT_BYTES, POINTER_BYTES, SPARE_ARGUMENTS, STRETCH_LOCAL_BYTES, DeviceSchedule
from .tensor_cores import CELL_BYTES

_CONSTANTS = (Space.WEIGHT, Space.PREPARED)
"""The runtime keeps these in one buffer."""


def stretches_of(steps: Sequence[Step], views: Mapping[Value, View]) -> list[tuple[Step, ...]]:
    """There are none if one kernel could not reach all their memory."""
    runs = (tuple(run) for joins, run in groupby(steps, _joins) if joins)
    stretches = [run for run in runs if len(run) > 1]
    if not stretches:
        return []
    device = steps[0].job.target
    assert isinstance(device, DeviceProfile)
    storages = {views[value].storage for stretch in stretches for step in stretch for value in step.tensors}
    buffers = sum(storage.space in (Space.INPUT, Space.OUTPUT) for storage in storages)
    room = min(device.max_parameter_bytes, STRETCH_LOCAL_BYTES) - 2 * SPARE_ARGUMENTS * INT_BYTES
    constant_bytes = sum(storage.bytes for storage in storages if storage.space in _CONSTANTS)
    return stretches if buffers * POINTER_BYTES <= room and constant_bytes <= device.max_allocation_bytes else []


def _joins(step: Step) -> bool:
    return isinstance(step.schedule, DeviceSchedule) and step.schedule.joins_stretch(step.job)


def join_stretches(
    stretches: Sequence[Sequence[Step]],
    views: Mapping[Value, View],
    arena: Mapping[Storage, int],
    kernels: Sequence[Kernel],
    sources: Sequence[OpenClSource],
    symbols: Sequence[Symbol],
) -> tuple[list[Kernel], list[OpenClSource]]:
    """The kernels with their launches redirected, and the sources that they then need."""
    overlapping = {name: overlaps for stretch in stretches for name, overlaps in _overlaps(stretch, views, arena)}
    launches = [launch for kernel in kernels if kernel.name in overlapping for launch in _launches(kernel)]
    if not launches:
        return list(kernels), list(sources)
    by_function = {source.functions[0]: source for source in sources}
    parts = {launch.function: launch for launch in launches}
    arguments = (argument for launch in launches for argument in launch.arguments)
    buffers = {(argument.space, argument.number) for argument in arguments if argument.space not in _CONSTANTS}
    source = _source([(by_function[name], launch) for name, launch in parts.items()], 1 + len(buffers), symbols)
    numbers = {name: number for number, name in enumerate(parts, 1)}

    def redirected(kernel: Kernel) -> Kernel:
        first, *later = (
            replace(launch, function=source.functions[0], part=numbers[launch.function]) for launch in _launches(kernel)
        )
        return replace(kernel, launches=(replace(first, overlaps=overlapping[kernel.name]), *later))

    joined = [redirected(kernel) if kernel.name in overlapping else kernel for kernel in kernels]
    used = {launch.function for kernel in joined for launch in kernel.launches}
    return joined, [source, *(other for other in sources if other.functions[0] in used)]


def _overlaps(
    stretch: Sequence[Step], views: Mapping[Value, View], arena: Mapping[Storage, int]
) -> Iterator[tuple[str, bool]]:
    """Each step's name, and whether it is independent of all the steps since the last barrier."""

    def share_memory(one: Storage, other: Storage) -> bool:
        if one in arena and other in arena:
            return arena[one] < arena[other] + other.bytes and arena[other] < arena[one] + one.bytes
        return one is other

    def disturbs(writer: Step, other: Step) -> bool:
        """Results that lie in one storage are different parts of a concatenation."""
        return any(
            share_memory(views[written].storage, views[touched].storage)
            and not (touched in other.sketch.outputs and views[written].storage is views[touched].storage)
            for written in (*writer.sketch.outputs, *writer.temporaries)
            for touched in other.tensors
        )

    running: list[Step] = []
    for step in stretch:
        overlaps = bool(running) and not any(disturbs(step, other) or disturbs(other, step) for other in running)
        running = [*running, step] if overlaps else [step]
        yield step.name, overlaps


def _launches(kernel: Kernel) -> list[OpenClLaunch]:
    return [launch for launch in kernel.launches if isinstance(launch, OpenClLaunch)]


def _source(
    parts: Sequence[tuple[OpenClSource, OpenClLaunch]], buffers: int, symbols: Sequence[Symbol]
) -> OpenClSource:
    sizes: dict[Symbol | index.Variable, str] = {symbol: f"size{number}" for number, symbol in enumerate(symbols)}
    cases = []
    for number, (source, launch) in enumerate(parts, 1):
        groups = index.render(launch.groups[0], sizes.__getitem__, "sf_floor_divide", "min")
        tensors = (f"SF_TENSOR({at})" for at in range(len(launch.arguments)))
        arguments = ", ".join(
            ("&gate", "group", "(__local uchar *)memory", *tensors, *sizes.values(), "status", "step->first_lookup")
        )
        settle = "barrier(CLK_LOCAL_MEM_FENCE);" if launch.local_bytes else ""
        enter = "" if "sf_enter" in source.as_part else "sf_enter(&gate); "
        call = f"{launch.function}_part({arguments}); {settle}"
        cases.append(f"    case {number}: {enter}SF_EACH_GROUP({groups}) {{ {call} }} break;")
    _, first_launch = parts[0]
    text = Template((Path(__file__).parent / "stretch.cl").read_text("utf-8")).safe_substitute(
        parts="".join(source.as_part for source, _ in parts),
        items=first_launch.group_size[0],
        cells=1 + max(launch.local_bytes for _, launch in parts) // CELL_BYTES,
        buffer_count=buffers,
        parameters=", ".join(
            (*(f"int {size}" for size in sizes.values()), *(f"__global uchar *buffer{at}" for at in range(buffers)))
        ),
        keep_buffers=" ".join(f"buffers[{at}] = buffer{at};" for at in range(buffers)),
        cases="\n".join(cases),
    )
    # Variants of one package may each have a program with such a kernel.
    name = f"stretch_{sha256(text.encode()).hexdigest()[:12]}"
    return OpenClSource(
        text.replace("$name", name),
        (name,),
        max((source.options for source, _ in parts), key=len),  # They differ only in whether they ask for wgmma.
        tuple(sorted({extension for source, _ in parts for extension in source.extensions})),
        tuple(dict.fromkeys(helper for source, _ in parts for helper in source.helpers)),
    )
