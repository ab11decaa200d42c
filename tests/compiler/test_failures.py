"""A crash, an interrupt, a kill or a full disk is reported for what it is, and loses nothing."""

import contextlib
import ctypes
import faulthandler
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from command_line import attempt, sketchfuse, written

from sketchfuse.compiler import compile
from sketchfuse.compiler.system.forking import ChildEnded, in_child
from sketchfuse.ir import UserError
from sketchfuse.runtime import load
from sketchfuse.runtime.cache import read_entry

MODEL = "model m(x: f32[N, 5]) -> (y) { w = weight f32[5, 40000] seeded; a = tanh(x); b = a @ w; y = softmax(b) }"
COMPILE = ("compile", "m.sf", "-o", "package", "--fusion", "none")


def limit_files(size):
    """To a writer this is much like a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    # An empty cache of packages, but not of the C runtime, which takes long to build.
    (tmp_path / "cache").mkdir()
    monkeypatch.setattr("sketchfuse.compiler.driver.cache.cache_folder", lambda part: tmp_path / "cache")
    written(tmp_path / "m.sf", MODEL)
    return tmp_path


@pytest.mark.parametrize(
    ("fault", "words"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: ctypes.string_at(0), "Segmentation fault"), (os.abort, "Aborted")],
)
def test_a_failure_inside_tvm_is_a_bug_with_a_reproducer(here, monkeypatch, fault, words):
    def build(function):
        if "b" in function.step.origins:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            faulthandler.disable()
            fault()
        return b""

    monkeypatch.setattr("sketchfuse.codegen.tir.cpu.backend.build", build)
    message = sketchfuse(*COMPILE, "--dim", "N=2", status=70).err
    (reproducer,) = here.glob("sketchfuse-*/kernel.sf")
    assert all(text in message for text in (str(reproducer), words, "a bug in sketchfuse")), message
    assert sketchfuse("explain", reproducer, "--json").json["outputs"] == {"b": "f32[2, 40000]"}
    assert not (here / "package").exists()


def test_the_earlier_package_and_the_cache_outlive_what_stops_a_compile(here, monkeypatch):
    def files():
        return {path: path.read_bytes() for folder in ("package", "cache") for path in (here / folder).iterdir()}

    def compile_until(place, stop):
        def work():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            monkeypatch.setattr(place, lambda *_: stop()) if place else stop()
            return attempt(*COMPILE, "--dim", "N=3")

        return in_child(work)

    sketchfuse(*COMPILE, "--dim", "N=2")
    before = files()
    building, linking = "sketchfuse.codegen.tir.cpu.backend.build", "sketchfuse.codegen.package.writer.write_archive"
    for place, stop, status, words in [
        (None, lambda: limit_files(100), 2, "set TMPDIR"),
        (building, lambda: signal.raise_signal(signal.SIGINT), 130, "Interrupted"),
        (building, lambda: signal.raise_signal(signal.SIGKILL), 2, "lack of memory"),
        (linking, lambda: signal.raise_signal(signal.SIGINT), 130, "Interrupted"),
        (None, lambda: limit_files(500_000), 2, "cannot write the package to package:"),
    ]:
        result = compile_until(place, stop)
        assert (result.status, words in result.err) == (status, True), result.err
        assert before.items() <= files().items()
        # Only kernels that were finished may be new.
        assert all(read_entry(path) for path in files().keys() - before.keys())
        assert not list(here.glob(".*"))

    for place in (linking, "sketchfuse.compiler.driver.cache._seal"):
        with pytest.raises(ChildEnded, match="Killed"):
            compile_until(place, lambda: signal.raise_signal(signal.SIGKILL))
        assert before.items() <= files().items()
    assert "y f32[2, 40000]" in sketchfuse("run", "package").out
    sketchfuse(*COMPILE, "--dim", "N=3")
    assert "y f32[3, 40000]" in sketchfuse("run", "package").out


SMALL = "model m(x: f32[3]) -> (y) { y = x * 2 }"


def compile_small(folder, **options):
    """Compiles afresh, and checks the package."""
    with load(compile(written(folder / "small.sf", SMALL), folder / "small", no_cache=True, **options)) as model:
        assert model.run({"x": np.float32([1, 2, 3])})["y"].tolist() == [2, 4, 6]
    return (folder / "small/libmodel.so").read_bytes()


def command(*arguments, before="", **settings):
    """The console script, in a process of its own."""
    script = f"{before}\nfrom sketchfuse.compiler.cli import main\nmain()"
    words = [sys.executable, "-c", script, *arguments]
    return subprocess.run(words, text=True, timeout=300, check=False, start_new_session=True, **settings)


@pytest.fixture
def own_cache(here, monkeypatch):
    """A copy of the tests' cache of the C runtime and of zig."""
    compile_small(here)
    for part in ("objects", "zig"):
        shutil.copytree(Path(os.environ["XDG_CACHE_HOME"], "sketchfuse", part), here / "own/sketchfuse" / part)
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "own"))
    return here / "own"


@pytest.mark.long
def test_damage_anywhere_in_the_cache_changes_nothing(here, own_cache):
    intact = compile_small(here)
    for file in filter(Path.is_file, own_cache.rglob("*")):
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\xff"))
    assert compile_small(here) == intact


@pytest.mark.long
def test_a_full_disk_under_the_cache_only_costs_time(here, monkeypatch):
    """Folders can be made there, but every file that is written meets /dev/full."""
    full = here / "full"

    def write_bytes(path, content, real=Path.write_bytes):
        return real(Path("/dev/full") if full in path.parents else path, content)

    monkeypatch.setenv("XDG_CACHE_HOME", str(full))
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    compile_small(here)
    # Nor did the C compiler, which the stand-in cannot stop, write there.
    assert not [path for path in full.rglob("*") if path.is_file()]


def test_the_runtime_is_compiled_afresh_by_the_users_compiler(here):
    if not shutil.which("cc"):
        pytest.skip("no C compiler; install gcc")
    wrapper = written(here / "my-cc", f'#!/bin/sh\necho "$@" >> {here}/calls\nexec cc "$@" -O0\n')
    wrapper.chmod(0o755)
    for _ in range(2):
        compile_small(here, cc=str(wrapper))
    assert (here / "calls").read_text().count("pool.c") == 2


def reap_every_child(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


@pytest.mark.parametrize("disposition", [signal.SIG_IGN, reap_every_child])
def test_statuses_are_known_whatever_the_caller_does_about_sigchld(here, disposition):
    earlier = signal.signal(signal.SIGCHLD, disposition)
    try:
        compile_small(here)
        with pytest.raises(UserError, match=r"C compiler .*false failed"):
            compile_small(here, cc="false")
        with pytest.raises(ChildEnded) as ended:
            in_child(lambda: time.sleep(60), patience=0.01)
        assert ended.value.status == -signal.SIGALRM
        assert signal.getsignal(signal.SIGCHLD) == disposition
    finally:
        signal.signal(signal.SIGCHLD, earlier)


@pytest.mark.parametrize("closed", [(2,), (1, 2), (0, 1, 2)])
def test_a_child_answers_when_standard_streams_are_closed(closed):
    def noisy():
        os.write(2, b"a warning from native code")
        return "answer"

    def work():
        for descriptor in closed:
            os.close(descriptor)
        return in_child(noisy)

    assert in_child(work) == "answer"


@pytest.mark.long
def test_the_command_works_when_nobody_can_read_it(here):
    written(here / "small.sf", SMALL)
    assert (
        command("run", "small.sf", "--no-cache", "-o", "y.npy", preexec_fn=lambda: os.closerange(0, 3)).returncode == 0
    )
    assert np.load("y.npy").shape == (3,)
    with Path("/dev/full").open("w") as full:
        assert command("explain", "small.sf", "--plan", "plan.toml", stderr=full).returncode == 0
        assert command("explain", "--no-such-option", stderr=full).returncode == 2
        assert command("explain", "small.sf", stdout=full).returncode == 2


ON_IMPORT = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
def as_import_error():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise ImportError from None
class in_finaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(lambda event, details: event == "import" and details[0] == %r and %s)
"""


@pytest.mark.parametrize(
    ("module", "action"), [("numpy", "as_import_error()"), ("lark", "as_import_error()"), ("lark", "in_finaliser()")]
)
def test_an_interrupt_during_an_import_is_an_interrupt(here, module, action):
    result = command(*COMPILE, "--dim", "N=5", "--no-cache", before=ON_IMPORT % (module, action), capture_output=True)
    assert (result.returncode, result.stderr.strip()) == (130, "Interrupted.")
    assert not (here / "package").exists()


def cap(kind, mebibytes):
    return lambda: resource.setrlimit(kind, (mebibytes << 20,) * 2)


@pytest.mark.parametrize(
    ("kind", "mebibytes"),
    [(resource.RLIMIT_AS, 40), (resource.RLIMIT_AS, 90), (resource.RLIMIT_AS, 280), (resource.RLIMIT_DATA, 30)],
)
def test_a_cap_on_memory_is_named_at_any_stage(here, kind, mebibytes):
    result = command(*COMPILE, "--dim", "N=2", "--no-cache", preexec_fn=cap(kind, mebibytes), capture_output=True)
    assert result.returncode == 2
    assert f"{mebibytes} MiB" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("mebibytes", "action", "status"),
    [
        (500, "os.abort()", 2),
        (1 << 20, "1 / 0", 70),
        (500, "(os.killpg(0, signal.SIGINT), time.sleep(60))", 130),
    ],
)
def test_only_a_cap_that_is_near_takes_the_blame(here, mebibytes, action, status):
    before = ON_IMPORT % ("lark", action)
    result = command(
        "explain", "m.sf", before=before, preexec_fn=cap(resource.RLIMIT_AS, mebibytes), capture_output=True
    )
    assert result.returncode == status, result.stderr


def test_python_is_told_of_a_cap_too(here):
    before = "from sketchfuse.compiler import compile; compile('m.sf', 'package', dims={'N': 2}, no_cache=True)"
    result = command(before=before, preexec_fn=cap(resource.RLIMIT_AS, 280), capture_output=True)
    assert "UserError: out of memory" in result.stderr.splitlines()[-1]
