"""From plans to a package. Kernels are built out of harm's way, and the one to blame is found if that fails."""

import signal
import tempfile
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from sketchfuse.codegen.build import Progress, build_variant
from sketchfuse.codegen.package import check_name, write_package
from sketchfuse.codegen.package.toolchain import compiler_command
from sketchfuse.codegen.package.writer import check_embeddable
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.program import Program, Variant, Weight
from sketchfuse.codegen.step import Step
from sketchfuse.codegen.view import Storage
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import CompilerBug, UserError
from sketchfuse.ir.fusion.sketch import Sketch

from ..system.forking import ChildEnded, Report, in_child
from ..system.limits import require_memory
from ..system.memory import tightest_limit
from .options import Options, PathName
from .reproducer import write_reproducer

_SCRATCH_BYTES = 1 << 20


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
        builder = Builder()
        packed = step.schedule.pack(step.job, builder) if step.packed else ()
        sources = {*packed, *Sketch((*step.sketch.nodes, *builder.nodes), ()).part(packed).inputs}
        storages |= {plan.views[value].storage for value in step.tensors if value not in sources}
    return [weight for storage, weight in plan.weights.items() if storage in storages]


def _require_memory_for(weights: Iterable[Weight]) -> None:
    if largest := max((weight.type for weight in weights), key=lambda type: type.largest_bytes, default=None):
        require_memory(largest.largest_bytes, f"storing a constant of {largest}")


def build(plan: Plan, options: Options, progress: Progress | None = None) -> Variant:
    """TVM and LLVM run in a child process, whose crash can be reported, and which Ctrl-C ends at once."""
    build_variant(_only(plan, ()), options.name)  # Loads TVM here, so that every later child has it.
    outcome = _attempt(plan, options, progress)
    if isinstance(outcome, Variant):
        return outcome
    _check_scratch_space()
    if (limit := tightest_limit()) and limit.is_near():
        raise UserError(limit.blame(outcome.rpartition("\n")[2]))
    step = _culprit(plan, options)
    if step is None:
        raise CompilerBug(f"building the kernels failed, though none was found that fails alone\n{outcome}")
    where = f"building {step.schedule} for {', '.join(step.origins)}"
    raise CompilerBug(f"{where} failed; {write_reproducer(step)} holds that kernel alone\n{outcome}")


def write(
    variants: Sequence[Variant], options: Options, folder: PathName, metadata: Mapping[str, str] | None = None
) -> None:
    _require_memory_for(weight for variant in variants for weight in variant.weights)
    program = Program(options.name, metadata or {}, tuple(variants))
    write_package(program, folder, options.cc, options.embed_weights, options.runner, options.host_architecture)


def _attempt(plan: Plan, options: Options, progress: Progress | None = None, quiet: bool = False) -> Variant | str:
    """The variant, or an account of the bug that was in the way."""
    # Weights are functions, which do not pickle. They have the same addresses in the child.
    weights = {id(weight): weight for weight in plan.weights.values()}

    def work(report: Report) -> tuple[Variant, list[int]] | Exception | str:
        try:
            with options.loaded_plugins.blamed():
                variant = build_variant(plan, options.name, report)
        except (UserError, OSError, MemoryError) as error:
            return error
        except Exception:
            return traceback.format_exc().rstrip()
        return replace(variant, weights=()), list(map(id, variant.weights))

    try:
        outcome = in_child(work, progress, quiet=quiet)
    except ChildEnded as end:
        if end.status == -signal.SIGKILL:
            raise UserError("the process that builds kernels was killed, perhaps for lack of memory") from None
        return f"The process that builds kernels {end}"
    if isinstance(outcome, Exception):
        raise outcome
    if isinstance(outcome, str):
        return outcome
    variant, addresses = outcome
    return replace(variant, weights=tuple(weights[address] for address in addresses))


def _check_scratch_space() -> None:
    """LLVM writes each object to a temporary file, and ends its process if that fails."""
    try:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(_SCRATCH_BYTES))
    except OSError as error:
        folder = tempfile.gettempdir()
        raise UserError(f"cannot write to {folder}: {error.strerror}; make room there, or set TMPDIR") from error


def _culprit(plan: Plan, options: Options) -> Step | None:
    def fails(steps: tuple[Step, ...]) -> bool:
        return isinstance(_attempt(_only(plan, steps), options, quiet=True), str)

    suspects = (*plan.prepare, *plan.steps)
    while (half := len(suspects) // 2) > 0:
        suspects = suspects[:half] if fails(suspects[:half]) else suspects[half:]
    return suspects[0] if suspects and fails(suspects) else None


def _only(plan: Plan, steps: tuple[Step, ...]) -> Plan:
    return replace(plan, prepare=(), steps=steps)
