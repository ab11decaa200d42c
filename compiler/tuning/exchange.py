"""Tunes for a machine that has no compiler: trials go there in a folder, and their results come back."""

import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.types import Array
from sketchfuse.runtime import measuring
from sketchfuse.runtime.manifest import MANIFEST

from ..overrides.tuning_keys import Site, digest
from ..overrides.tuning_log import option_table, read_option
from .building import TrialBuilder
from .search import Trial
from .session import Limits, Session


def export(session: Session, inputs: Callable[[Graph], Mapping[str, Array]], limits: Limits, folder: Path) -> int:
    """Writes the next trials, and gives their number."""
    _clear(folder)
    session.save(session.log)
    exported: list[dict[str, Any]] = []
    measuring.write_trials(folder / measuring.TRIALS, exported)
    for number, (search, deadline) in enumerate(session.turns(limits), 1):
        builder = TrialBuilder(search, session.options, inputs(search.space.graph), folder, f"variant{number}")
        adopted, winners = search.adopted(session.log), search.winners(session.log)
        to_confirm = [adopted] if adopted == winners else [adopted, winners]
        queue = [Trial.confirming(changes) for changes in to_confirm if changes]
        waiting: list[Trial] = []
        while queue or (len(waiting) < limits.trials and time.monotonic() + builder.build_seconds < deadline):
            if (trial := queue.pop(0) if queue else search.next_trial(session.log, waiting)) is None:
                break
            session.progress(f"Building trial {len(exported) + 1}", len(waiting), int(limits.trials))
            built = builder.build(trial, len(exported) + 1)
            if isinstance(built, str):
                session.fail(search, trial, built)
                continue
            if not trial.confirms:
                waiting.append(trial)
            exported.append(
                {"request": built.request, "search": search.space.identity} | _trial_table(trial, built.plan)
            )
            measuring.write_trials(folder / measuring.TRIALS, exported)
    return len(exported)


def take_results(session: Session, path: Path) -> int:
    """Enters what another machine measured, and gives the number of trials."""
    path = path / measuring.RESULTS if path.is_dir() else path
    searches, tables = {search.space.identity: search for search in session.searches}, measuring.read_trials(path)
    other = UserError(f"{path} is for another model, other options or another compiler; give those of the export")
    log = session.log
    for number, table in enumerate(tables):
        session.progress("Reading the results", number, len(tables))
        if "result" not in table:
            raise UserError(f"{path} holds no results; run `python -m sketchfuse.runtime.measuring` on its folder")
        try:
            search, trial = searches.get(table["search"]), _trial_of(table)
            if search is None or _plan_digest(plan := search.space.plan(trial.changes)) != table["plan"]:
                raise other
            entered = search.with_result(log, trial, plan, table["result"])
            # Results that are imported again must not count as a second measurement.
            if trial.confirms or any(entered[site].tried[-1] not in log[site].tried for site in trial.varied):
                log = entered
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{path}: trial {number + 1} is damaged; copy the file again") from error
    session.save(log)
    return len(tables)


def _plan_digest(plan: Plan) -> str:
    return digest("\n".join(f"{step.name} {step.schedule}" for step in plan.steps))


def _trial_table(trial: Trial, plan: Plan) -> dict[str, Any]:
    changes = [
        {"site": site, "varied": site in trial.varied} | option_table(option) for site, option in trial.changes.items()
    ]
    return {"plan": _plan_digest(plan), "confirms": trial.confirms, "changes": changes}


def _trial_of(table: Mapping[str, Any]) -> Trial:
    options = {Site(*change["site"]): read_option(change, "a trial") for change in table["changes"]}
    varied = tuple(Site(*change["site"]) for change in table["changes"] if change["varied"])
    return Trial({site: option for site, option in options.items() if option is not None}, varied, table["confirms"])


def _clear(folder: Path) -> None:
    """Makes the folder, or empties it of an earlier export."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not (folder / measuring.TRIALS).exists():
        raise UserError(f"{folder} holds files that are not exported trials; choose a new or empty folder")
    for manifest in folder.glob(f"variant*-*/{MANIFEST}"):
        shutil.rmtree(manifest.parent)
    for file in (*folder.glob("variant*-inputs.npz"), folder / measuring.RESULTS):
        file.unlink(missing_ok=True)
