"""Gets the code of plans' kernels: from the cache, or else from workers, whose crashes can be reported."""

import os
import signal
import tempfile
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from sketchfuse.codegen.build import Code, build_code, step_digest
from sketchfuse.codegen.emission import backend_of
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.step import Step
from sketchfuse.ir.errors import CompilerBug, UserError

from ..system.forking import ChildEnded, share_out
from ..system.memory import tightest_limit
from .cache import KernelCache
from .options import Options
from .reproducer import write_reproducer

MOST_WORKERS = 8
"""Each takes memory, and beyond this the stages that run on one core take most of the time."""

_SCRATCH_BYTES = 1 << 20


class _Task(NamedTuple):
    digest: str
    plan: Plan
    step: Step


def codes_of(
    plans: Sequence[Plan],
    options: Options,
    progress: Callable[[int, int], None] = lambda done, total: None,
    like_a_trial: bool = False,
) -> dict[str, Code]:
    """By the digests of the steps. `progress` is told how many are at hand, and out of how many.

    `like_a_trial` takes as long as a trial of tuning does: it uses one worker, and no cache.
    """
    is_cached = not (options.no_cache or like_a_trial)
    cache = KernelCache.of(options.name, options.loaded_plugins.files) if is_cached else KernelCache()
    distinct = {step_digest(plan, step): (plan, step) for plan in plans for step in (*plan.prepare, *plan.steps)}
    codes = {digest: code for digest, (_, step) in distinct.items() if (code := cache.fetch(step, digest))}
    missing = [_Task(digest, plan, step) for digest, (plan, step) in distinct.items() if digest not in codes]
    progress(len(codes), len(distinct))
    if not missing:
        return codes

    def work(task: int) -> Code | Exception | str:
        """The code, an error to raise, or an account of a bug."""
        _, plan, step = missing[task]
        try:
            with options.loaded_plugins.blamed():
                return build_code(plan, step, options.name)
        except (UserError, OSError, MemoryError) as error:
            return error
        except Exception:
            return traceback.format_exc().rstrip()

    def deliver(task: int, outcome: Code | Exception | str) -> None:
        digest, _, step = missing[task]
        if isinstance(outcome, Exception):
            raise outcome
        if isinstance(outcome, str):
            _blame(step, outcome)
        codes[digest] = outcome
        cache.keep(step, digest, outcome)
        progress(len(codes), len(distinct))

    backend_of(plans[0].target)  # Loads TVM here, so that every later child has it.
    workers = 1 if like_a_trial else min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    try:
        share_out(work, len(missing), workers, deliver)
    except ChildEnded as end:
        if end.status == -signal.SIGKILL:
            raise UserError("the process that builds kernels was killed, perhaps for lack of memory") from None
        _blame(None if end.task is None else missing[end.task].step, f"The process that builds kernels {end}")
    finally:
        cache.trim()
    return codes


def _blame(step: Step | None, account: str) -> NoReturn:
    """A failure is a bug, unless the disk or the memory was short."""
    _check_scratch_space()
    if (limit := tightest_limit()) and limit.is_near():
        raise UserError(limit.blame(account.rpartition("\n")[2])) from None
    if step is None:
        raise CompilerBug(f"building failed between two kernels\n{account}") from None
    where = f"building {step.schedule} for {', '.join(step.origins)}"
    raise CompilerBug(f"{where} failed; {write_reproducer(step)} holds that kernel alone\n{account}") from None


def _check_scratch_space() -> None:
    """LLVM writes each object to a temporary file, and ends its process if that fails."""
    try:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(_SCRATCH_BYTES))
    except OSError as error:
        folder = tempfile.gettempdir()
        raise UserError(f"cannot write to {folder}: {error.strerror}; make room there, or set TMPDIR") from error
