"""Builds a plan's kernels. Steps that are alike share their code, and each code is built apart from the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from sketchfuse.ir import host, ops
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph, Value
from sketchfuse.ir.index import Dimension
from sketchfuse.ir.types import TensorType

from .emission import backend_of, emit
from .opencl.stretches import join_stretches
from .plan.planner import Plan
from .program import (
    Agreement,
    Argument,
    BlockKernels,
    CpuLaunch,
    HostProgram,
    Kernel,
    OpenClLaunch,
    OpenClSource,
    Space,
    Variant,
)
from .step import Step
from .target.device import MOST_ELEMENTS, DeviceProfile
from .tir.lookups import checked_lookups
from .view import Storage, View


@dataclass(frozen=True)
class BuiltFunction:
    product: bytes | OpenClSource
    launch: CpuLaunch | OpenClLaunch
    """Without its arguments."""
    tensors: tuple[int, ...]
    """Where each argument stands among a step's tensors."""


Code = tuple[BuiltFunction, ...]
"""Serves every step with one digest. It holds nothing of TVM, nor of the step that it was built for."""


def build_variant(plan: Plan, name: str) -> Variant:
    """Builds every kernel in this process. `name` starts the name of every function."""
    distinct = {step_digest(plan, step): step for step in (*plan.prepare, *plan.steps)}
    return assemble(plan, {digest: build_code(plan, step, name) for digest, step in distinct.items()})


def step_digest(plan: Plan, step: Step) -> str:
    """Of all in the plan that the step's code depends on. It is the same in every process."""
    views = [plan.views[value] for value in step.tensors]
    layouts = tuple((view.dtype, view.strides, view.offset - view.fixed_offset, _alignment(view)) for view in views)
    job = step.job
    settings = job.precision, job.fast_math, job.may_pack, job.follows_layouts, plan.target, plan.graph.symbols
    return sha256(
        repr((step.sketch.signature, step.schedule.name, step.schedule, layouts, settings)).encode()
    ).hexdigest()


def _alignment(view: View) -> tuple[bool, ...]:
    """Whether it starts at a multiple of each vector that OpenCL kernels move: 4 or 8 elements, or 16 bytes."""
    counts = (4, 8, 16) if view.dtype.size == 1 else (4, 8)
    return tuple(view.fixed_offset % count == 0 for count in counts)


def build_code(plan: Plan, step: Step, name: str) -> Code:
    """Unlike `step_digest` and `assemble`, this needs TVM."""
    build = backend_of(plan.target).build
    return tuple(
        BuiltFunction(build(function), function.launch(()), tuple(map(step.tensors.index, function.used)))
        for function in emit(plan, step, f"{name}_{step.schedule.name}_{step_digest(plan, step)[:12]}")
    )


def assemble(plan: Plan, codes: Mapping[str, Code]) -> Variant:
    """`codes` holds that of each step, by its digest."""
    steps = [(step, codes[step_digest(plan, step)]) for step in (*plan.prepare, *plan.steps)]
    functions = [(step, function) for step, code in steps for function in code]
    used = dict.fromkeys(
        plan.views[step.tensors[at]].storage for step, function in functions for at in function.tensors
    )
    # Weights keep the plan's order, so that they can be packed before any code is known. Those that only their packed
    # form replaced are left out.
    weights = [storage for storage in plan.weights if storage in used]
    prepared = [storage for storage in used if storage.space is Space.PREPARED]
    numbers = {storage: number for storages in (weights, prepared) for number, storage in enumerate(storages)}
    kernels = [_kernel(plan, step, code, numbers) for step, code in steps]
    products = dict.fromkeys(function.product for _, function in functions)
    sources = [product for product in products if isinstance(product, OpenClSource)]
    kernels, sources = join_stretches(plan.stretches, plan.views, plan.arena, kernels, sources, plan.graph.symbols)
    inputs, outputs = _model_types(plan.graph)
    return Variant(
        target=plan.target,
        symbols=plan.graph.symbols,
        inputs=inputs,
        outputs=outputs,
        weights=tuple(plan.weights[storage] for storage in weights),
        prepared_bytes=tuple(storage.bytes for storage in prepared),
        arena_bytes=plan.workspace_bytes,
        prepare=tuple(kernels[: len(plan.prepare)]),
        kernels=tuple(kernels[len(plan.prepare) :]),
        objects=tuple(product for product in products if isinstance(product, bytes)),
        sources=_programs(sources),
        host=_host_program(plan),
        state=plan.graph.state,
    )


def _model_types(graph: Graph) -> tuple[dict[str, TensorType], dict[str, TensorType]]:
    """Of the inputs and the outputs, with the state's axes back in the model's order."""
    inputs = {value.name: value.type for value in graph.inputs}
    outputs = {name: value.type for name, value in graph.outputs.items()}
    for state in graph.state:
        for types, position in ((inputs, state.input), (outputs, state.output)):
            name, stored = list(types.items())[position]
            types[name] = stored.with_shape([stored.shape[axis] for axis in state.model_order(stored.rank)])
    return inputs, outputs


def _host_program(plan: Plan) -> HostProgram | None:
    if not isinstance(plan.graph, host.HostedGraph):
        # A plain list of kernels needs a program only to compare sizes before it runs.
        agreements = _agreements(plan.steps)
        whole = BlockKernels(range(len(plan.steps)), agreements)
        return HostProgram((host.Run(0),), (whole,), {}) if agreements else None
    blocks = tuple(BlockKernels(steps, _agreements(plan.steps[steps.start : steps.stop])) for steps in plan.blocks)
    buffers = {
        buffer: Argument(storage.space, storage.number, plan.arena.get(storage, 0), buffer.dtype.size)
        for buffer, storage in plan.buffers.items()
    }
    return HostProgram(plan.graph.program, blocks, buffers)


def _agreements(steps: Sequence[Step]) -> tuple[Agreement, ...]:
    """Each pair of sizes that a `refit` takes to be equal, blamed on the first node that does."""
    refits = (node for step in steps for node in step.sketch.nodes if isinstance(node.operator, ops.Refit))
    found: dict[tuple[Dimension, Dimension], Agreement] = {}
    for node in refits:
        for actual, assumed in zip(node.inputs[0].shape, node.output.shape, strict=True):
            if actual != assumed:
                found.setdefault((actual, assumed), Agreement(actual, assumed, node.name))
    return tuple(found.values())


def _programs(sources: list[OpenClSource]) -> tuple[OpenClSource, ...]:
    """One source for each set of build options, since a driver takes long to start on each."""
    alike: dict[str, list[OpenClSource]] = {}
    for source in sources:
        alike.setdefault(source.options, []).append(source)
    return tuple(
        OpenClSource(
            "".join(dict.fromkeys(text for source in parts for text in (*source.helpers, source.text))),
            tuple(name for source in parts for name in source.functions),
            options,
            tuple(sorted({name for source in parts for name in source.extensions})),
        )
        for options, parts in alike.items()
    )


def _kernel(plan: Plan, step: Step, code: Code, numbers: Mapping[Storage, int]) -> Kernel:
    launches: list[Any] = []
    for function in code:
        arguments = tuple(_argument(plan, step.tensors[at], numbers) for at in function.tensors)
        launches.append(replace(function.launch, arguments=arguments))
    return Kernel(
        name=step.name,
        nodes=step.origins,
        schedule=str(step.schedule),
        launches=tuple(launches),
        lookups=tuple(node.name for node in checked_lookups(step.sketch)),
        flops=step.estimate.flops,
        bytes=step.estimate.bytes,
        estimated_seconds=step.estimate.seconds,
    )


def _argument(plan: Plan, value: Value, numbers: Mapping[Storage, int]) -> Argument:
    view = plan.views[value]
    storage, width = view.storage, view.dtype.size
    start = plan.arena.get(storage, 0)
    if isinstance(profile := plan.target, DeviceProfile):
        limit = min(profile.max_allocation_bytes, MOST_ELEMENTS * width)
        if (end := start + storage.bytes) > limit:
            what = "the workspace" if storage.space is Space.ARENA else f"the tensor {value.name!r}"
            raise UserError(
                f"{what} needs a buffer of {end} bytes, but with the device profile {profile.name} "
                f"kernels can reach {limit}; use a smaller batch, or another --device-profile"
            )
    return Argument(storage.space, numbers.get(storage, storage.number), start + view.fixed_offset * width, width)
