"""The Python loader and the CPU runtime behind it."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import toy_programs as toy

from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import CpuLaunch, Kernel, Program, Space, Weight
from sketchfuse.ir import index
from sketchfuse.ir.graph import State
from sketchfuse.ir.types import DType, TensorType
from sketchfuse.runtime import PackageError, blob_id, cache_blob, load


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranged")
    write_package(toy.cpu_program(index.symbol("rows", 0, 300)), folder)
    return folder


@pytest.fixture
def copy(package, tmp_path):
    return Path(shutil.copytree(package, tmp_path / "copy"))


def check(model, rows=7, seed=0):
    given = toy.inputs(rows, seed=rows)
    np.testing.assert_array_equal(model.run(given)["y"], toy.expected(given, seed))


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


@pytest.mark.parametrize("threads", [1, 2, 3, 8, 19])
def test_every_size_on_any_number_of_threads(package, threads):
    with load(package, threads=threads) as model:
        assert (model.threads, model.device) == (threads, None)
        for rows in [*range(20), 299, 300, 1]:
            check(model, rows)


def test_each_of_millions_of_tasks_runs_once(tmp_path):
    tasks = 3_000_017
    source = """
        void model_count(unsigned char *y, long task, long previous, void *scratch, int *status) { y[task]++; }
        void model_clear(unsigned char *y, long task, long previous, void *scratch, int *status) { y[task] = 0; }
    """
    output = (toy.argument(Space.OUTPUT),)
    launches = (CpuLaunch("model_clear", output, tasks, 0), *[CpuLaunch("model_count", output, tasks, 0)] * 3)
    variant = replace(
        toy.cpu_variant(1),
        inputs={},
        outputs={"y": TensorType(DType.U8, (tasks,))},
        weights=(),
        prepare=(),
        kernels=(Kernel("count", (), "toy", launches),),
        objects=(toy.c_object(source),),
    )
    write_package(Program("model", {}, (variant,)), tmp_path)
    assert (load(tmp_path, threads=3).run({})["y"] == 3).all()


def test_listed_sizes_share_weights_and_others_are_refused(tmp_path):
    write_package(toy.cpu_program(1, 4, 16), tmp_path)
    assert (tmp_path / "model.weights").read_bytes().count(toy.weights().tobytes()) == 1
    with load(tmp_path) as model:
        assert model.inputs["x"].shape == ("1|4|16", 32)
        for rows in (16, 1, 4):
            check(model, rows)
        with pytest.raises(PackageError, match=r"'x' has shape \[5, 32\], but axis 0 must be 1, 4 or 16"):
            check(model, 5)


class Producer:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: x.astype(">f4"),
        Producer,
    ],
    ids=["fortran", "strided", "read-only", "unaligned", "big-endian", "dlpack"],
)
def test_arrays_of_any_layout(package, disguise):
    given = toy.inputs(5)
    result = load(package).run(given | {"x": disguise(given["x"])})["y"]
    np.testing.assert_array_equal(result, toy.expected(given))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"x": given["x"]}, "missing input 'order'; the package takes 'x', 'order'"),
        (lambda given: given | {"z": 1}, "unknown input 'z'"),
        (lambda given: given["x"], "as a dict"),
        (lambda given: given | {"x": given["x"].astype("f8")}, "'x' is float64, but the package takes float32"),
        (lambda given: given | {"x": given["x"][0]}, r"has shape \[32\], but the package takes \[rows, 32\]"),
        (lambda given: given | {"x": given["x"][:, :8]}, r"'x' has shape \[5, 8\], but axis 1 must be 32"),
        (lambda given: toy.inputs(301), "axis 0 must be from 0 to 300"),
        (
            lambda given: given | {"order": given["order"] + 1},
            "index is out of range in node 'picked': the axis has size 32",
        ),
    ],
)
def test_bad_inputs_are_refused_and_the_model_goes_on(package, change, message):
    model = load(package)
    with pytest.raises(PackageError, match=message):
        model.run(change(toy.inputs(5)))
    check(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"threads": 0}, "from 1 to"), ({"threads": 2**32 + 1}, "from 1 to"), ({"device": "gpu"}, "takes no device")],
)
def test_bad_options(package, options, message):
    with pytest.raises(PackageError, match=message):
        load(package, **options)


def test_profile_names_each_kernel(package):
    times = load(package).profile(toy.inputs(200))
    assert [(each.name, each.nodes) for each in times] == [("scale", ("mul",)), ("gather", ("gather", "add"))]
    assert all(each.seconds > 0 for each in times)


def test_profile_counts_the_tasks_of_that_run(package):
    model = load(package)
    for rows in (200, 0, 1):
        assert [kernel.tasks for kernel in model.profile(toy.inputs(rows))] == [rows, toy.WIDTH]


def test_a_kernel_of_several_launches_has_the_tasks_of_the_widest(tmp_path):
    variant = toy.cpu_variant(index.symbol("rows", 1, 300))
    scale, gather = variant.kernels
    kernels = (replace(gather, launches=scale.launches + gather.launches), replace(scale, launches=()), scale)
    write_package(Program("model", {}, (replace(variant, kernels=kernels),)), tmp_path)
    model = load(tmp_path)
    assert [kernel.tasks for kernel in model.profile(toy.inputs(5))] == [toy.WIDTH, 0, 5]
    assert [kernel.tasks for kernel in model.profile(toy.inputs(200))] == [200, 0, 200]


def test_profile_keeps_kernels_apart_when_the_caller_is_preempted(tmp_path):
    tasks = {"opening": 1, "first": 2, "second": 2, "skipped": 0, "closing": 1}
    functions = {name: f"model_{name}" for name in tasks} | {"skipped": "model_closing"}
    kernels = tuple(Kernel(name, (), "toy", (CpuLaunch(functions[name], (), tasks[name], 0),)) for name in tasks)
    code = toy.c_object((Path(__file__).parent / "callers" / "stalling.c").read_text())
    variant = replace(toy.cpu_variant(1), inputs={}, prepare=(), kernels=kernels, objects=(code,))
    write_package(Program("model", {}, (variant,)), tmp_path)
    assert [kernel.seconds for kernel in load(tmp_path, threads=2).profile({})] == pytest.approx([1, 2, 8, 0, 16])


def flip(content, at):
    return content[:at] + bytes([content[at] ^ 0x80]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.weights", lambda content: content[:-1], "truncated"),
        ("model.weights", lambda content: b"", "truncated"),
        ("model.weights", lambda content: content + b"\n", "altered"),
        ("model.weights", lambda content: flip(content, 1031), "altered"),
        ("model.weights", lambda content: flip(content, 500), "altered"),
        ("model.weights", lambda content: flip(content, 25), "another package"),
        ("libmodel.so", lambda content: content[:5000], "libmodel.so is damaged"),
        ("manifest.json", lambda content: content[:-20], "damaged"),
        ("manifest.json", lambda content: content.replace(b'"format": 1', b'"format": 99'), "has format 99"),
        ("manifest.json", lambda content: content.replace(b'"inputs"', b'"in"'), "damaged"),
        ("manifest.json", lambda content: content.replace(b'"f32"', b'"f16"'), "damaged"),
        ("manifest.json", lambda content: b"[]", "not that of a sketchfuse package"),
    ],
)
def test_damaged_files_are_refused(copy, name, damage, message):
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(PackageError, match=message):
        load(copy)


def test_missing_files_are_named(copy):
    (copy / "model.weights").unlink()
    with pytest.raises(PackageError, match=r"model\.weights"):
        load(copy)
    with pytest.raises(PackageError, match="not a package"):
        load(copy.parent)
    with pytest.raises(PackageError, match="does not exist"):
        load(copy / "nothing")


def test_a_change_anywhere_in_large_weights_is_noticed(tmp_path):
    variant = toy.cpu_variant(7)
    large = np.random.default_rng(0).integers(0, 255, 5_000_003, np.uint8)
    variant = replace(variant, weights=(*variant.weights, Weight(TensorType.of(large), lambda: large)))
    write_package(Program("model", {}, (variant,)), tmp_path)
    check(load(tmp_path, copy_weights=True))
    path = tmp_path / "model.weights"
    content = path.read_bytes()
    swapped = content[:2048] + content[3072:4096] + content[2048:3072] + content[4096:]
    for damaged in (swapped, *(flip(content, at) for at in (2**21 - 1, 2**21, len(content) - 1))):
        path.write_bytes(damaged)
        with pytest.raises(PackageError, match="altered"):
            load(tmp_path)


def test_blobs(package):
    blob = cache_blob(package, id="first")
    assert blob_id(blob) == "first"
    model = load(bytearray(blob), id="first")
    check(model)
    assert model.cache_blob() == blob
    with pytest.raises(PackageError, match="stale: its id is first, not second"):
        load(blob, id="second")
    with pytest.raises(PackageError, match=r"stale.*format"):
        load(flip(blob, 8))
    for at in [*range(100), *range(100, len(blob), 397)]:
        for damaged in (flip(blob, at), blob[:at]):
            with pytest.raises(PackageError):
                load(damaged)


def test_a_recompiled_folder_loads_anew_while_the_old_model_runs(tmp_path):
    write_package(toy.cpu_program(7, seed=1), tmp_path)
    old = load(tmp_path)
    write_package(toy.cpu_program(3, seed=2), tmp_path)
    check(load(tmp_path), 3, seed=2)
    check(old, 7, seed=1)


def test_closing_releases_threads_and_files(package):
    gc.collect()
    files = len(list(Path("/proc/self/fd").iterdir()))
    before = thread_count()
    with load(package, threads=4) as model:
        assert thread_count() >= before + 3
    # Linux lists a thread for a moment after it has been joined.
    for _ in range(1000):
        time.sleep(0.01 * (thread_count() > before))
    assert thread_count() <= before
    assert len(list(Path("/proc/self/fd").iterdir())) == files
    with pytest.raises(PackageError, match="closed"):
        check(model)


def test_a_shared_pool_outlives_the_model_that_lent_it(package):
    with load(package, threads=3) as lender:
        before = thread_count()
        borrower = load(package, share=lender)
        assert borrower.threads == 3
        assert thread_count() <= before
    check(borrower, 100)


def test_models_that_share_a_pool_die_in_a_cycle_and_after_fork(package):
    script = """if True:
        import gc, os, sys
        import numpy as np
        from sketchfuse.runtime import load
        given = {"x": np.ones((99, 32), "f4"), "order": np.zeros(32, "i4")}
        lender = load(sys.argv[1], threads=2)
        cycle = [lender, load(sys.argv[1], share=lender)]
        cycle.append(cycle)
        expected = lender.run(given)["y"]
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            cycle.pop(1).run(given)
            assert (lender.run(given)["y"] == expected).all()
        del lender, cycle
        gc.collect()
        assert "libmodel" not in open("/proc/self/maps").read()
    """
    subprocess.run([sys.executable, "-c", script, package], check=True, timeout=100)


def test_threads_share_a_model_and_one_closes_it(package):
    model = load(package, threads=2)

    def run(rows):
        for _ in range(100):
            check(model, rows)

    def run_until_closed(rows):
        with pytest.raises(PackageError, match="closed"):
            while True:
                check(model, rows)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, (3, 50, 300)))
        running = threads.map(run_until_closed, (3, 300))
        run(9)
        model.close()
        list(running)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_of_fork_runs_though_another_thread_was_running(package):
    model, done, given = load(package, threads=3), threading.Event(), toy.inputs(300)

    def keep_running():
        while not done.is_set():
            model.run(given)

    busy = threading.Thread(target=keep_running)
    busy.start()
    try:
        for _ in range(5):
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                try:
                    check(model, 200)
                    os._exit(0 if thread_count() == 3 else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        busy.join()


FORKED_KERNEL = """
    #include <unistd.h>
    /* With `held` set, task 3 lasts until it is cleared. Otherwise it only takes longest. */
    void model_mark(volatile char *held, volatile char *y, long task, long previous, void *scratch, long *status) {
        if (*held) while (task == 3 && *held) usleep(1000);
        else usleep(task == 3 ? 400000 : 50000);
        y[task] = 1;
    }
"""


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("has_state", [False, True])
def test_a_child_of_fork_inherits_nothing_of_a_run_that_is_half_done(tmp_path, has_state):
    """Sixteen threads are two clusters, each of which counts its finished tasks. A state adds a lock in Python."""
    tasks, byte = 16, TensorType(DType.U8, (1,))
    launch = CpuLaunch("model_mark", (toy.argument(Space.INPUT), toy.argument(Space.OUTPUT)), tasks, 0)
    variant = replace(
        toy.cpu_variant(1),
        inputs={"held": byte, **({"old": byte} if has_state else {})},
        outputs={"y": TensorType(DType.U8, (tasks,)), **({"new": byte} if has_state else {})},
        state=(State(input=1, output=1, axis=None),) if has_state else (),
        prepare=(),
        kernels=(Kernel("mark", (), "toy", (launch,)),),
        objects=(toy.c_object(FORKED_KERNEL),),
    )
    write_package(Program("model", {}, (variant,)), tmp_path)
    model, held, marks = load(tmp_path, threads=tasks), np.ones(1, np.uint8), np.zeros(tasks, np.uint8)
    busy = threading.Thread(target=model.run, args=({"held": held}, {"y": marks}))
    busy.start()
    try:
        while marks.sum() < tasks - 1:
            time.sleep(0.01)
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            try:
                outputs = model.run({"held": np.zeros(1, np.uint8)}, {"y": np.zeros(tasks, np.uint8)})
                os._exit(0 if outputs["y"].all() else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        held[0] = 0
        busy.join()


def test_it_needs_only_numpy_and_honours_affinity(package):
    script = """if True:
        import json, os, sys
        os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
        from sketchfuse.runtime import load
        model = load(sys.argv[1])
        print(json.dumps([model.threads, list(sys.modules)]))
    """
    result = subprocess.run([sys.executable, "-c", script, package], capture_output=True, check=True)
    threads, modules = json.loads(result.stdout)
    assert (threads, result.stderr) == (1, b"")
    assert not [name for name in modules if name.startswith(("tvm", "onnx", "sketchfuse.ir", "sketchfuse.co"))]
