"""From plans to a package. Weights are packed, and the runtime is compiled, while the kernels are built."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

from sketchfuse.codegen.build import assemble
from sketchfuse.codegen.package import check_name, write_package
from sketchfuse.codegen.package.toolchain import compiler_command
from sketchfuse.codegen.package.writer import check_embeddable, drafted
from sketchfuse.codegen.plan.forms import recipes
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.program import Program, Variant, Weight
from sketchfuse.codegen.view import Storage

from ..system.forking import ahead
from ..system.limits import memory_blamed, require_memory
from .kernels import codes_of
from .options import Options, PathName

FEW_WEIGHT_BYTES = 4 << 20
"""Packing less than this takes less time than starting a child process for it."""


def build_package(
    plans: Sequence[Plan],
    options: Options,
    folder: PathName,
    metadata: Mapping[str, str] | None = None,
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None,
) -> None:
    """Write a package with a variant for each plan. It has the bytes that `build` and then `write` would give."""
    check_package(plans, options)
    expected = [tuple(_weights_read(plan)) for plan in plans]
    has_few_weights = sum(weight.type.largest_bytes for weights in expected for weight in weights) < FEW_WEIGHT_BYTES
    settings = options.cc, options.embed_weights, options.runner, options.host_architecture
    with drafted(options.name, [plan.target for plan in plans], folder, *settings) as draft:
        pack, compile_runtime = partial(draft.write_weights, expected), draft.compile_runtime
        with (
            nullcontext(pack) if has_few_weights else ahead(pack) as packed,
            nullcontext(compile_runtime) if draft.has_cached_runtime() else ahead(compile_runtime) as runtime,
        ):
            with memory_blamed():  # Or `drafted` would report a library that fails to load as a full disk.
                codes = codes_of(plans, options, partial(progress, "Building kernels"))
            variants = tuple(assemble(plan, codes) for plan in plans)
            progress("Packing weights", 0, 1)
            weights = packed()
            # A template may read a weight that it packs too, or leave one unread.
            if (read := [variant.weights for variant in variants]) != expected:
                _require_memory_for(weight for variant in variants for weight in variant.weights)
                weights = draft.write_weights(read)
            progress("Linking", 0, 1)
            draft.finish(Program(options.name, metadata or {}, variants), weights, runtime())


def check_package(plans: Sequence[Plan], options: Options) -> None:
    """Refuse now what `write` would refuse once the kernels were built."""
    check_name(options.name)
    compiler_command(options.cc)
    weights = [weight for plan in plans for weight in _weights_read(plan)]
    _require_memory_for(weights)
    if options.embed_weights:
        check_embeddable(weights)


def _weights_read(plan: Plan) -> list[Weight]:
    """Without those that a schedule packs, since a kernel that has the packed form may not read them."""
    storages: set[Storage] = set()
    for step in (*plan.prepare, *plan.steps):
        packings = recipes(step.job, step.schedule) if step.packed else ()
        sources = {value for packing in packings for value in packing.inputs}
        storages |= {plan.views[value].storage for value in step.tensors if value not in sources}
    return [weight for storage, weight in plan.weights.items() if storage in storages]


def _require_memory_for(weights: Iterable[Weight]) -> None:
    if largest := max((weight.type for weight in weights), key=lambda type: type.largest_bytes, default=None):
        require_memory(largest.largest_bytes, f"storing a constant of {largest}")


def build(plan: Plan, options: Options, like_a_trial: bool = False) -> Variant:
    return assemble(plan, codes_of([plan], options, like_a_trial=like_a_trial))


def write(
    variants: Sequence[Variant], options: Options, folder: PathName, metadata: Mapping[str, str] | None = None
) -> None:
    _require_memory_for(weight for variant in variants for weight in variant.weights)
    program = Program(options.name, metadata or {}, tuple(variants))
    write_package(program, folder, options.cc, options.embed_weights, options.runner, options.host_architecture)
