"""Builds trial packages. A config that no heuristic picks may crash TVM, or keep LLVM busy for minutes."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sketchfuse.codegen.build import build_variant
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.types import Array
from sketchfuse.runtime import measuring

from ..driver.building import build, check_package, write
from ..driver.options import Options
from ..system.forking import ChildEnded, in_child
from ..workbench.verify import tolerance_for
from .search import Search, Trial

ROUNDS, CONFIRMING_ROUNDS = 8, 24
_BUILD_PATIENCE_SECONDS, _BUILD_PATIENCE_FACTOR = 30, 5
_LONGEST_MESSAGE = 200


class Built(NamedTuple):
    plan: Plan
    request: measuring.Request
    """How to measure its package."""


class TrialBuilder:
    """Builds one variant's packages in a folder."""

    def __init__(self, search: Search, options: Options, inputs: Mapping[str, Array], folder: Path, name: str) -> None:
        self.search, self._options, self.folder, self._name = search, options, folder, name
        check_package([search.space.untuned], options)
        start = time.monotonic()
        write([build(search.space.untuned, options, like_a_trial=True)], options, folder / f"{name}-untuned")
        self.build_seconds = time.monotonic() - start
        arrays = [inputs[value.name] for value in search.space.graph.inputs]
        measuring.write_inputs(folder / f"{name}-inputs.npz", arrays)
        # Half is left for the untuned package's own error.
        tolerance = tolerance_for(search.space.untuned.graph, options) / 2
        shapes = [list(array.shape) for array in arrays]
        self._request = measuring.Request(f"{name}-untuned", "", f"{name}-inputs.npz", shapes, tolerance, ROUNDS)

    def build(self, trial: Trial, label: object) -> Built | str:
        """Writes the trial's package, or says why it cannot be built."""
        if not trial.changes:
            return Built(self.search.space.untuned, self._request._replace(trial=self._request.untuned))
        try:
            plan = self.search.space.plan(trial.changes)
        except Exception as error:
            return f"planning failed: {_describe(error)}"
        name = f"{self._name}-{label}"
        patience = _BUILD_PATIENCE_SECONDS + _BUILD_PATIENCE_FACTOR * self.build_seconds
        request = self._request._replace(trial=name, rounds=CONFIRMING_ROUNDS if trial.confirms else ROUNDS)
        return _build_apart(plan, self._options, self.folder / name, patience) or Built(plan, request)


def _build_apart(plan: Plan, options: Options, folder: Path, patience: float) -> str | None:
    """Writes the package from a child process, or says why not. Raises `UserError` for a full disk and its like."""

    def work() -> UserError | str | None:
        try:
            variant = build_variant(plan, options.name)
            try:
                write([variant], options, folder)
            except UserError as error:
                return error
        except Exception as error:
            return f"building failed: {_describe(error)}"
        return None

    try:
        outcome = in_child(work, patience=patience, quiet=True)
    except ChildEnded as end:
        return f"building {end}"
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def _describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_MESSAGE]
