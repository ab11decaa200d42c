"""The configs of release 1's templates, as configs of today's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sketchfuse.codegen.opencl.configs import QUAD
from sketchfuse.codegen.plan.scheduler import Scheduler
from sketchfuse.codegen.schedule import Job, Schedule
from sketchfuse.ir import index, ops
from sketchfuse.ir.fusion.verdict import Verdict

from ..imposed import PlanEntry, check_config, schedule_of

_PIPELINE = "pipeline"
_GAINED_FIELDS = {"rows": {"splits": 1}}
"""By template, the values that give release 1's kernel. A field that a config leaves out would be chosen."""


@dataclass(frozen=True)
class _Counterpart:
    """How one of the pipeline's fields follows from the job and some old fields."""

    sources: tuple[str, ...]
    value: Callable[..., Any]


@dataclass(frozen=True)
class _Retired:
    """A template whose kernels are now pipelines."""

    example: Mapping[str, Any]
    fields: Mapping[str, _Counterpart]


def _extents(job: Job) -> list[int]:
    return [index.largest(extent) for extent in job.stages[-1].domain]


def _block_of_rows(job: Job, count: int) -> list[int]:
    """All the columns of `count` rows of the last product. Its rows ran on from one image or matrix into the next,
    which a tile's cannot, so this may hold fewer."""
    tile = _extents(job)
    column_axis = len(tile) - 1 if isinstance(job.sketch.roots[-1].operator, ops.MatMul) else 1
    for axis in reversed(range(len(tile))):
        if axis != column_axis:
            tile[axis] = min(tile[axis], count)
            count //= max(tile[axis], 1)
    return tile


def _band(job: Job, lines: int) -> list[int]:
    if isinstance(job.sketch.roots[-1].operator, ops.MatMul):
        return _block_of_rows(job, lines)
    return [{0: 1, 2: min(lines, extent)}.get(axis, extent) for axis, extent in enumerate(_extents(job))]


def _block_of_queries(job: Job, count: int) -> list[int]:
    extents = _extents(job)
    return [*[1] * (len(extents) - 2), count, extents[-1]]


def _expanded_patch(job: Job, patch: list[int]) -> list[int]:
    """With no stencil between the two products, the patch was 1 by a number of rows."""
    if len(job.sketch.roots) == 2 and len(patch) == 2:
        return _block_of_rows(job, patch[1])
    return [1, *_extents(job)[1:2], *patch]


def _constant(value: Any) -> _Counterpart:
    return _Counterpart((), lambda _: value)


def _same(source: str) -> _Counterpart:
    return _Counterpart((source,), lambda _, value: value)


def _listed(*sources: str) -> _Counterpart:
    return _Counterpart(sources, lambda _, *values: list(values))


_WORK_GROUP = _Counterpart(
    ("row_items", "column_items", "slices"), lambda _, rows, columns, slices: rows * columns * slices
)
_CHAIN_EXAMPLE = {"patch": (7, 7), "k0": 4, "row_items": 8, "column_items": 8, "slices": 1}

_CPU = {
    "depth_first": _Retired(
        {"lines": 4, "rows": (6, 6), "columns": (16, 16)},
        {
            "tile": _Counterpart(("lines",), _band),
            "chunk": _constant(0),
            "rows": _same("rows"),
            "columns": _same("columns"),
            "transposed": _constant(False),
        },
    ),
    "attention": _Retired(
        {"rows": 6, "queries": 16, "keys": 96},
        {
            "tile": _Counterpart(("queries",), _block_of_queries),
            "chunk": _same("keys"),
            "rows": _listed("rows", "rows"),
            "columns": _listed("queries", "queries"),
            "transposed": _constant(True),
        },
    ),
}
_OPENCL = {
    "chain": _Retired(
        _CHAIN_EXAMPLE,
        {
            "tile": _Counterpart(("patch", "column_items"), lambda _, patch, items: [1, QUAD * items, *patch]),
            "chunk": _constant(0),
            "items": _WORK_GROUP,
            "column_items": _listed("column_items"),
            "slices": _listed("slices"),
            "k0": _listed("k0"),
        },
    ),
    "expansion": _Retired(
        {**_CHAIN_EXAMPLE, "last_column_items": 8},
        {
            "tile": _Counterpart(("patch",), _expanded_patch),
            "chunk": _Counterpart(("column_items",), lambda _, items: QUAD * items),
            "items": _WORK_GROUP,
            "column_items": _listed("column_items", "last_column_items"),
            "slices": _Counterpart(("slices",), lambda _, slices: [slices, 1]),
            # The last product took each chunk in one step.
            "k0": _Counterpart(("k0", "column_items"), lambda _, k0, items: [k0, QUAD * items]),
        },
    ),
    "attention": _Retired(
        {"m0": 2, "n0": 4, "row_items": 8, "column_items": 8},
        {
            "tile": _Counterpart(("m0", "row_items"), lambda job, m0, items: _block_of_queries(job, m0 * items)),
            "chunk": _Counterpart(("n0", "column_items"), lambda _, n0, items: n0 * items),
            "items": _Counterpart(("row_items", "column_items"), lambda _, rows, columns: rows * columns),
            "column_items": _listed("column_items", "column_items"),
            "slices": _constant([1, 1]),
        },
    ),
}


def with_gained_fields(template: str | None, config: Mapping[str, Any]) -> dict[str, Any]:
    return {**_GAINED_FIELDS.get(template or "", {}), **config}


def is_retired(template: str | None, job: Job, scheduler: Scheduler) -> bool:
    """A plug-in may have taken the name."""
    is_taken = any(other.name == template and other.suits(job) for other in scheduler.templates)
    return template in (_CPU if job.is_cpu else _OPENCL) and not is_taken


def migrated_schedule(entry: PlanEntry, job: Job, scheduler: Scheduler) -> Schedule | Verdict:
    """As `schedule_of`, for an entry that may name a retired template."""
    if not is_retired(entry.schedule, job, scheduler):
        return schedule_of(entry, job, scheduler)
    retired = (_CPU if job.is_cpu else _OPENCL)[entry.schedule or ""]
    check_config(entry, retired.example)
    known = {name: field for name, field in retired.fields.items() if entry.config.keys() >= set(field.sources)}
    if unused := set(entry.config).difference(*(field.sources for field in known.values())):
        reason = f"{' and '.join(sorted(unused))} cannot be translated without the fields that are left out"
    elif len(job.sketch.roots) < 2:
        reason = "the sketch does not have several stages"
    else:
        config = {name: field.value(job, *map(entry.config.get, field.sources)) for name, field in known.items()}
        found = schedule_of(replace(entry, schedule=_PIPELINE, config=config if entry.config else {}), job, scheduler)
        if isinstance(found, Schedule):
            return found
        reason = found.reason
    return Verdict("schedule", f"{entry.schedule} is now {_PIPELINE}, which has no such config: {reason}")
