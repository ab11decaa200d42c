"""The search's decisions, on invented times."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from command_line import written
from onnx_models import parse, random

from sketchfuse.codegen.cpu.product import Direct
from sketchfuse.compiler.driver import api
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.overrides.tuning_keys import FUSION
from sketchfuse.compiler.overrides.tuning_log import Config, Log, read_log, write_log
from sketchfuse.compiler.tuning.candidates import neighbours
from sketchfuse.compiler.tuning.search import Search, Trial
from sketchfuse.compiler.tuning.space import Space

pytestmark = pytest.mark.filterwarnings("error")

MODEL = """
block conv(x, channels) -> y {
  w = weight f32[channels, x.shape[1], 1, 1] seeded
  y = conv2d(x, w)
}
model m(a: f32[1, 64, 24, 24], b: f32[1, 48, 24, 24], c: f32[1, 32, 24, 24], d: f32[1, 3, 64, 64]) -> (p, q, r, s) {
  p = conv(a, 64)
  q = conv(b, 64)
  r = conv(c, 64)
  w = weight f32[32, 3, 3, 3] seeded
  s = conv2d(d * 0.5 + 1, w, pad=1)
}
"""
OPTIONS = {"arch": "x86-64-v3"}


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    options = Options(**OPTIONS)
    (graph,) = api.read_graphs(written(tmp_path_factory.mktemp("model") / "m.sf", MODEL), options)
    return Search(Space(graph, options.targets[0], options.settings))


@pytest.mark.parametrize("options", [OPTIONS, {"target": "opencl", "device_profile": "desktop"}])
def test_trials_of_a_tied_embedding_start_from_what_compiling_gives(options, tmp_path):
    text = "g (int64[7] ids) => (y) { x = Gather(rows, ids)  w = Transpose(rows)  z = MatMul(x, w)  y = Softmax(z) }"
    onnx.save(parse(text, rows=random(301, 64)), tmp_path / "m.onnx")
    options = Options(**options)
    (graph,) = api.read_graphs(tmp_path / "m.onnx", options)
    space = Space(graph, options.targets[0], options.settings)
    untuned = {kernel.site: Config.of(kernel.step.schedule) for kernel in space.kernels}
    assert {site: sketch.default for site, sketch in space.sketches({}).items()} == untuned
    for site, config in untuned.items():
        steps = space.plan({site: config}).steps
        assert [step.schedule for step in steps] == [step.schedule for step in space.untuned.steps]


def run(search, log, trial, seconds, machine="here", whole=None):
    """`seconds` gives a step's time, or None for a crash."""
    plan = search.space.plan(trial.changes)
    if None in map(seconds, plan.steps):
        return search.with_result(log, trial, plan, {"machine": machine, "failure": "crashed"})

    def side(steps):
        return {"whole": [sum(map(seconds, steps))] * 8, "kernels": {step.name: [seconds(step)] * 8 for step in steps}}

    result = {"machine": machine, "untuned": side(search.space.untuned.steps), "trial": side(plan.steps)}
    if whole is not None:
        result["trial"]["whole"] = np.multiply(result["untuned"]["whole"], whole)
    return search.with_result(log, trial, plan, result)


def searched(search, seconds, trials):
    log = run(search, Log(), Trial.confirming({}), seconds)
    for _ in range(trials):
        log = run(search, log, search.next_trial(log), seconds)
    return log


def longer_unrolling_wins(step):
    return 1e-4 * (1 + 4 / min(step.schedule.unroll, 16)) if step.sketch.roots else 1e-5


@pytest.fixture(scope="module")
def climbed(search):
    return searched(search, longer_unrolling_wins, 28)


def test_neighbours_differ_in_one_field():
    found = list(neighbours(Direct(6, 16, 4, 1, 1, "rows"), {("direct", "order"): ["rows", "panels"]}))
    assert sorted(config.rows for name, config in found if name == "rows") == [3, 4, 5, 7, 8, 9, 12]
    assert [config for name, config in found if name == "order"] == [Direct(6, 16, 4, 1, 1, "panels")]
    assert [config.row_blocks for name, config in found if name == "row_blocks"] == [2]


def test_the_search_climbs_to_configs_that_no_template_offers(search, climbed):
    plan = search.space.plan(search.winners(climbed))
    assert [step.schedule.unroll for step in plan.steps] == [16] * 4
    assert climbed.choices == {}
    for site, entry in climbed.entries.items():
        assert len(entry.attempts(search.winners(climbed).get(site))) == (0 if site.kind == FUSION else 2)
        assert max(len(entry.attempts(attempt.option)) for attempt in entry.tried) <= 2


def test_a_stored_log_resumes_where_it_stopped(search, climbed, tmp_path):
    write_log(tmp_path / "log", climbed)
    assert read_log(tmp_path / "log") == climbed
    assert search.next_trial(read_log(tmp_path / "log")) == search.next_trial(climbed)


@pytest.mark.parametrize(
    ("whole", "is_kept"), [([0.9] * 8, True), ([1.1] * 8, False), ([0.995] * 8, False), ([0.8] * 5 + [1.2] * 3, False)]
)
def test_changes_are_kept_only_if_the_whole_model_clearly_wins(search, climbed, whole, is_kept):
    winners = search.winners(climbed)
    log = run(search, climbed, Trial.confirming(winners), longer_unrolling_wins, whole=whole)
    assert log.choices == (winners if is_kept else {})


def test_earlier_choices_stay_against_worse_ones_and_go_when_they_lose(search, climbed):
    winners = search.winners(climbed)
    log = run(search, climbed, Trial.confirming(winners), longer_unrolling_wins, whole=0.7)
    fewer = dict(list(winners.items())[:1])
    assert run(search, log, Trial.confirming(fewer), longer_unrolling_wins, whole=0.9).choices == winners
    assert run(search, log, Trial.confirming(winners), longer_unrolling_wins, whole=1.05).choices == {}


def test_a_lucky_measurement_does_not_survive_confirming(search):
    log = searched(search, lambda step: 1e-4 if step.schedule.name != "pointwise" else 1, 1)
    trial = search.next_trial(log)
    defaults = {step.schedule for step in search.space.untuned.steps}
    log = run(search, log, trial, lambda step: 1e-4 if step.schedule in defaults else 5e-5)
    winners = search.winners(log)
    assert winners
    assert search.survivors(run(search, log, Trial.confirming(winners), lambda step: 1e-4), winners) == {}


def test_a_failure_is_narrowed_down_to_its_culprit(search):
    log = searched(search, longer_unrolling_wins, 1)
    trial = search.next_trial(log)
    assert len(trial.varied) == 4
    culprit = search.space.plan(trial.changes).steps[1]

    def seconds(step):
        is_culprit = (step.sketch.signature, step.schedule) == (culprit.sketch.signature, culprit.schedule)
        return None if is_culprit else 1e-4

    for _ in range(5):
        log = run(search, log, search.next_trial(log), seconds)
    last = [log[site].attempts(option)[-1] for site, option in trial.changes.items()]
    assert sorted((attempt.failure, attempt.among) for attempt in last) == [("", 1)] * 3 + [("crashed", 1)]


def test_small_kernels_wait_for_large_ones(search):
    log = searched(search, lambda step: 1 if step.sketch.inputs[0].shape[1] == 48 else 1e-3, 1)
    (site,) = search.next_trial(log).varied
    assert "f32[1,48,24,24]" in log[site].about


def test_measurements_from_another_machine_are_forgotten(search, climbed):
    log = run(search, climbed, Trial.confirming({}), longer_unrolling_wins, machine="elsewhere")
    assert max(len(entry.tried) for entry in log.entries.values()) == 1


def test_a_close_merge_is_undone_if_it_loses_and_compiling_agrees(search, tmp_path):
    def seconds(step):
        has_prologue = step.sketch.roots and len(step.sketch.nodes) > 1
        return 2 * longer_unrolling_wins(step) if has_prologue else longer_unrolling_wins(step)

    log = searched(search, seconds, 14)
    log = run(search, log, Trial.confirming(search.winners(log)), seconds)
    assert [option for site, option in log.choices.items() if site.kind == FUSION] == [False]
    write_log(tmp_path / "log", log)
    options = Options(**OPTIONS, tuning=tmp_path / "log")
    plan = api.make_plan(search.space.graph, search.space.target, options)
    api.warn_of_unused_tuning([plan], options)
    assert [step.schedule for step in plan.steps] == [step.schedule for step in search.space.plan(log.choices).steps]
    assert len(plan.steps) == len(search.space.untuned.steps) + 1
    assert all(step.schedule.unroll > 4 for step in plan.steps if step.sketch.roots)
    assert [decision.verdict.rule for decision in plan.decisions] == ["tuning"]


def test_a_merge_that_was_passed_over_is_made_if_it_wins(tmp_path):
    options = Options(**OPTIONS)
    (graph,) = api.read_graphs(written(tmp_path / "m.sf", MODEL), options)

    def against_prologues(job, schedule):
        return schedule.estimate(job) * (1.15 if job.sketch.roots and len(job.sketch.nodes) > 1 else 1)

    search = Search(Space(graph, options.targets[0], replace(options.settings, cost_model=against_prologues)))
    log = searched(search, lambda step: 1e-4, 2)
    assert list(search.winners(log).values()) == [True]
    assert (len(search.space.untuned.steps), len(search.space.plan(search.winners(log)).steps)) == (5, 4)
