"""`tune` and `--tuning`, as a user meets them."""

import json
import platform
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import attempt, refusal, sketchfuse, written

from sketchfuse.compiler import compile
from sketchfuse.compiler.driver import api
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.overrides.tuning_keys import SKETCH, site_of
from sketchfuse.compiler.overrides.tuning_log import read_log
from sketchfuse.compiler.system.forking import ChildEnded, in_child
from sketchfuse.compiler.tuning import building
from sketchfuse.runtime import measuring

FAULTY = Path(__file__).parents[1] / "faulty_template.py"
MODEL = """
model m(x: f32[N, 24]) -> (y) {
  w = weight f32[24, 32] seeded
  y = relu(matmul(x, w))
}
"""
LOG = """\
# Format 1, which must stay readable. The key must not change either.
format = 1

[[confirmed]]
model = "m(f32[12, 24]) on x86-64-v3"
plan = "0123456789abcdef"
machine = "A processor, 2 cores, 2 in use"
measured = 1.5
untuned = 2

[[sketch]]
about = "matmul maximum: f32[12,24] f32[24,32]"
key = "7ea1637111f8ec8c"
target = "x86-64-v3"
schedule = "direct"
config = { columns = 8, rows = 3 }
machine = "A processor, 2 cores, 2 in use"
tried = [
  { estimated = 1.2, measured = 1.5, untuned = 2.0, schedule = "direct", config = { columns = 8, rows = 3 } },
  { failure = "took too long", among = 1, schedule = "direct", config = { columns = 8, rows = 32 } },
]
"""
PINNED = ("--arch", "x86-64-v3", "--dim", "N=12")


@pytest.fixture
def model(tmp_path):
    return written(tmp_path / "m.sf", MODEL)


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(building, "ROUNDS", 1)
    monkeypatch.setattr(building, "CONFIRMING_ROUNDS", 2)


def tile(model, log, *flags):
    result = sketchfuse("explain", model, "--json", "--tuning", log, *(flags or PINNED))
    config = result.json["sketches"][0]["config"]
    return (config["rows"], config["columns"]), result.err


@pytest.mark.parametrize(
    "content", [LOG, "\ufeff" + LOG.replace("\n", "\r\n").replace(" = ", "\t=\t").rstrip() + " # größer"]
)
def test_format_1_applies_however_it_is_saved(model, tmp_path, content):
    (tmp_path / "log").write_bytes(content.encode())
    assert tile(model, tmp_path / "log") == ((3, 8), "")


def test_keys_do_not_depend_on_names(model, tmp_path):
    def keys(path, dim):
        options = Options(dims={dim: "1..9"})
        plan = api.make_plan(*api.read_graphs(path, options), *options.targets, options)
        return [site_of(SKETCH, step.job) for step in plan.steps]

    renamed = MODEL.replace("N", "batch").replace("x", "image").replace("w =", "v =").replace("w)", "v)")
    assert keys(model, "N") == keys(written(tmp_path / "other.sf", renamed), "batch") != []


@pytest.mark.parametrize(
    ("old", "new", "flags", "notice"),
    [
        ("", "", ("--arch", "x86-64-v4", "--dim", "N=12"), "tuned for x86-64-v3, not for x86-64-v4"),
        ("", "", ("--arch", "x86-64-v3", "--dim", "N=16"), "the model has no such sketch"),
        ('"direct"\n', '"gone"\n', (), "no template 'gone'"),
        ("{ columns = 8, rows = 3 }\n", "{ depth = 2 }\n", (), "unknown key 'depth'"),
        ("{ columns = 8, rows = 3 }\n", "{ rows = 0 }\n", (), "rows"),
    ],
)
def test_choices_that_no_longer_apply_are_reported(model, tmp_path, old, new, flags, notice):
    chosen, said = tile(model, written(tmp_path / "log", LOG.replace(old, new)), *flags)
    assert chosen != (3, 8)
    assert "not applied" in said
    assert notice in said


def test_the_cache_tells_logs_apart_and_still_warns(model, tmp_path):
    def schedule(text):
        compile(model, tmp_path / "out", arch="x86-64-v3", dims={"N": 12}, tuning=written(tmp_path / "log", text))
        return json.loads((tmp_path / "out/manifest.json").read_text())["variants"][0]["kernels"][0]["schedule"]

    assert "rows=3," in schedule(LOG)
    for _ in range(2):
        with pytest.warns(UserWarning, match="no template 'gone'"):
            assert "rows=3," not in schedule(LOG.replace('"direct"', '"gone"'))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL, "not valid TOML"),
        (LOG.replace("format = 1", "format = 2"), "has format 2"),
        ("format = 1\ndisable = []\n", "is a plan"),
        (LOG.replace("target =", "tagret ="), "sketch 1: unknown key 'tagret'"),
        (LOG.replace("untuned = 2.0", 'untuned = "2,0"'), "sketch 1, tried 1: untuned must be a number"),
        (LOG + LOG[LOG.index("[[sketch]]") :].replace("3 }", "4 }"), "stands twice"),
    ],
)
def test_a_file_that_is_no_log_is_refused_and_left_alone(model, tmp_path, text, message):
    log = written(tmp_path / "log", text)
    assert message in refusal("explain", model, "--tuning", log, *PINNED)
    assert message in refusal("tune", model, "-o", log, *PINNED)
    assert log.read_text() == text


@pytest.mark.long
def test_tuning_survives_an_interrupt_and_resumes(model, tmp_path, target, monkeypatch):
    log, flags, calls = tmp_path / "log", ("--dim", "N=12", "--target", target), []

    def measure(*arguments, real=measuring.measure):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(measuring, "measure", measure)
    sketchfuse("tune", model, "-o", log, *flags, status=130)
    (before,) = read_log(log).entries.values()
    assert (len(before.tried), before.chosen) == (2, None)
    sketchfuse("tune", model, "-o", log, "--trials", 1, *flags)
    (after,) = read_log(log).entries.values()
    assert after.tried[:2] == before.tried
    assert after.tried[2].measured > 0
    report = sketchfuse("tune", model, "-o", log, "--report", *flags).out
    assert "Of estimate" in report
    assert "matmul maximum" in report


def test_the_log_outlives_a_kill_and_a_full_disk(model, tmp_path, monkeypatch):
    log = tmp_path / "log"
    tune = ("tune", model, "-o", log, "--dim", "N=12", "--trials", 1)
    sketchfuse(*tune)
    before = read_log(log)

    def tune_until(place, stop):
        def work():
            monkeypatch.setattr(place, stop)
            return attempt(*tune)

        return in_child(work)

    def kill(*_):
        signal.raise_signal(signal.SIGKILL)

    def fill_disk(*_, real=measuring.measure):
        result = real(*_)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        return result

    def die_while_writing(path, text, **_):
        path.write_bytes(text[:300].encode())
        kill()

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    measure = "sketchfuse.runtime.measuring.measure"
    for place, stop in ((measure, kill), ("pathlib.Path.write_text", die_while_writing)):
        with pytest.raises(ChildEnded, match="Killed"):
            tune_until(place, stop)
        assert read_log(log) == before
    result = tune_until(measure, fill_disk)
    assert (result.status, f"cannot write {log}" in result.err) == (2, True), result.err
    assert read_log(log) == before

    sketchfuse(*tune)
    ((earlier,), (later,)) = (stored.entries.values() for stored in (before, read_log(log)))
    assert later.tried[: len(earlier.tried)] == earlier.tried != later.tried


def test_faulty_candidates_are_recorded_and_never_kept(tmp_path):
    expected = {17: "wrong output: 'y'", 18: "crashed", 19: "ValueError: no such loop", 20: "building crashed"}
    for size, failure in expected.items():
        model = written(tmp_path / "m.sf", f"model m(x: f32[{size}]) -> (y) {{\n y = x * x\n}}")
        sketchfuse("tune", model, "-o", tmp_path / str(size), "--trials", 1, "--plugin", FAULTY)
        (entry,) = read_log(tmp_path / str(size)).entries.values()
        assert failure in entry.tried[-1].failure
        assert entry.chosen is None


def test_a_hanging_candidate_is_stopped(tmp_path):
    model = written(tmp_path / "m.sf", "model m(x: f32[21]) -> (y) {\n y = x * x\n}")
    assert "took too long" in sketchfuse("tune", model, "-o", tmp_path / "log", "--trials", 1, "--plugin", FAULTY).err


def test_trials_are_measured_where_there_is_no_compiler(model, tmp_path):
    log, folder = tmp_path / "log", tmp_path / "trials to go"
    tune = ("tune", model, "-o", log, "--dim", "N=12")
    without_compiler = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['tvm', 'sketchfuse.compiler', 'sketchfuse.ir']));"
        "runpy.run_module('sketchfuse.runtime.measuring', run_name='__main__')"
    )

    def measure_as_twice_as_fast():
        subprocess.run([sys.executable, "-c", without_compiler, folder, "--threads", "1"], check=True)
        document = json.loads((folder / "results.json").read_text())
        for result in (trial["result"] for trial in document["trials"]):
            for side, seconds in (("untuned", [2e-3]), ("trial", [1e-3])):
                result[side] = {"whole": seconds, "kernels": dict.fromkeys(result[side]["kernels"], seconds)}
        return written(tmp_path / "results.json", json.dumps(document))

    assert "--export" in refusal(*tune, "--arch", "x86-64-v3" if platform.machine() == "aarch64" else "aarch64")
    assert "Wrote 2 trials" in sketchfuse(*tune, "--export", folder, "--trials", 2).out
    assert "holds no results" in refusal(*tune, "--import", folder / "trials.json")
    results = measure_as_twice_as_fast()
    assert "another model" in refusal(*tune[:-1], "N=13", "--import", results)
    assert "0 changes kept" in sketchfuse(*tune, "--import", results, "--export", folder, "--trials", 0).out
    assert "(2.00x)" in sketchfuse(*tune, "--import", measure_as_twice_as_fast()).out
    assert len(read_log(log).choices) == 1
    assert "warning" not in sketchfuse("verify", model, "--dim", "N=12", "--tuning", log).err
    assert "not exported trials" in refusal(*tune, "--export", tmp_path)
