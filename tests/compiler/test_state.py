"""`--state`: tensors that an instance keeps from run to run."""

import json
import threading

import numpy as np
import onnx
import pytest
from command_line import refusal, sketchfuse, written
from decoders import DEPTH, DIMS, SHARED, STATE, VOCABULARY, Oracle, decoder
from kernels import model
from onnx_models import assert_same, compiled, expected, parse, random

from sketchfuse.compiler import compile, jit
from sketchfuse.ir import UserError
from sketchfuse.runtime import PackageError, load

DECODER = decoder()
FLAGS = ["--state", STATE, *(word for name, size in DIMS.items() for word in ("--dim", f"{name}={size}"))]
LOG = model("x: f32[new, 3], log: f32[past, 3]", "y = concat(log, x * 2, axis=0)")
LOG_DIMS = {"past": "0..6", "new": "1..4"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("decoder") / "decoder.onnx"
    onnx.save(DECODER, path)
    return path


@pytest.fixture(scope="module")
def package(source, target):
    return compile(source, source.with_name(target), target=target, state=STATE, dims=DIMS)


def follow(loaded, oracle, *counts):
    for count in counts:
        inputs = oracle.inputs(count)
        assert_same(loaded.run(inputs), oracle.run(inputs))
    assert_same(loaded.get_state(), oracle.cache)


def test_a_decoder_follows_onnx_runtime_through_prompts_tokens_and_resets(package):
    oracle = Oracle(DECODER)
    with load(package) as loaded:
        assert (list(loaded.inputs), list(loaded.outputs)) == (["tokens", "mask", "places"], ["logits"])
        assert list(loaded.state) == list(oracle.cache)
        follow(loaded, oracle)
        follow(loaded, oracle, 7, 1, 1, 9, 2, 1)
        for keep in (20, 5, 0):
            loaded.reset(keep)
            oracle.keep(keep)
            follow(loaded, oracle, 1, 4, 1)


def test_each_instance_has_its_own_state_which_another_can_take_over(package):
    oracle, other = Oracle(DECODER), Oracle(DECODER)
    with load(package) as first, load(package, share=first) as second:
        follow(first, oracle, 5)
        follow(second, other, 2, 1)
        second.set_state(first.get_state())
        follow(second, oracle, 1, 3)
        part = {"past.1.key": np.asfortranarray(random(1, SHARED, 9, DEPTH))}
        second.set_state(part)
        oracle.cache |= part
        follow(second, oracle, 1)


def test_a_run_that_fails_leaves_the_state_as_it_was(package):
    oracle = Oracle(DECODER)
    with load(package) as loaded:
        follow(loaded, oracle, 9, 9, 9, 9)
        for count in (1, 3):
            with pytest.raises(PackageError, match=f"index is out of range.* size {VOCABULARY}"):
                loaded.run(oracle.inputs(count) | {"tokens": np.full((1, count), VOCABULARY)})
        with pytest.raises(PackageError, match=r"'mask' has shape \[1, 5\], but axis 1 must be 38 to agree"):
            loaded.run(oracle.inputs(2) | {"mask": np.ones((1, 5), np.int64)})
        with pytest.raises(PackageError, match=r"unknown input 'past\.0\.key'.*keeps its state itself"):
            loaded.run(oracle.inputs(2) | oracle.cache)
        follow(loaded, oracle, 4, 1)
        with pytest.raises(PackageError, match=r"the state is full: 'past\.0\.key' has reached 41 .* from 0 to 40"):
            loaded.run(oracle.inputs(1))
        loaded.set_state(loaded.get_state())
        follow(loaded, oracle)
        loaded.reset(keep=40)
        oracle.keep(40)
        follow(loaded, oracle, 9)


def test_a_bad_state_is_refused_whole(package):
    oracle = Oracle(DECODER)
    with load(package) as loaded:
        follow(loaded, oracle, 3)
        longer = {name: random(1, SHARED, 4, DEPTH) for name in oracle.cache}
        for wrong, message in (
            (random(1, SHARED, 5, DEPTH), "must agree with the rest of the state"),
            (random(1, SHARED + 1, 4, DEPTH), r"cannot have the shape \[1, 3, 4, 32\]"),
            (
                random(1, SHARED, 4, DEPTH, dtype=np.float64),
                r"is float64\[1, 2, 4, 32\], but the package keeps float32",
            ),
            (random(4), r"keeps float32\[1, 2, past, 32\]"),
        ):
            with pytest.raises(PackageError, match=message):
                loaded.set_state(longer | {"past.1.value": wrong})
        with pytest.raises(PackageError, match=r"between \[1, 2, 0, 32\] and \[1, 2, 49, 32\]"):
            loaded.set_state({name: random(1, SHARED, 50, DEPTH) for name in oracle.cache})
        with pytest.raises(PackageError, match="unknown state 'tokens'"):
            loaded.set_state({"tokens": np.zeros(1)})
        for keep, message in ((4, "can keep 0 to 3 positions, not 4"), (-1, "whole number"), (1.5, "whole number")):
            with pytest.raises(PackageError, match=message):
                loaded.reset(keep)
        follow(loaded, oracle, 1)


def test_no_kernel_touches_the_past_but_to_attend_to_it(source):
    """Attention reads the cache once, and the mask grows too. A copy would read and write it as well."""

    def traffic(past):
        flags = [word.replace("past=0..40", f"past=0..{past}") for word in FLAGS]
        sketches = sketchfuse("explain", source, "--json", *flags).json["sketches"]
        return sum(sketch["bytes"] for sketch in sketches)

    cache_bytes = 4 * SHARED * 1000 * DEPTH * 4
    assert traffic(4000) - traffic(2000) < 2 * cache_bytes


def test_single_steps_have_kernels_of_their_own(package):
    variants = json.loads((package / "manifest.json").read_text())["variants"]
    assert [variant["inputs"]["tokens"] for variant in variants] == [[1, 1], [1, "new"]]


def test_a_model_that_cannot_take_a_single_step_goes_without_them():
    network = parse("""g (float[past] log, float[new] x) => (longer, y) <int64[1] third = {2}> {
        longer = Concat <axis = 0> (log, x)  y = Gather(x, third) }""")
    with compiled(network, state="longer=log", dims={"past": "0..9", "new": "1..5"}) as loaded:
        assert len(loaded.manifest["variants"]) == 1
        assert loaded.run({"x": np.float32([5, 6, 7])})["y"] == 7


@pytest.mark.long
@pytest.mark.parametrize("batch", ["1..3", [1, 3]])
def test_a_new_state_takes_its_batch_from_the_first_run(batch):
    small = decoder(layers=1)
    with compiled(small, state={"present.*": "past.*"}, dims=DIMS | {"batch": batch}) as loaded:
        follow(loaded, Oracle(small, batch=3), 4, 1)
        with pytest.raises(PackageError, match=r"the state 'past\.0\.key' has shape \[3, 2, 5, 32\], but axis 0 must"):
            loaded.run(Oracle(small).inputs(1) | {"mask": np.ones((1, 6), np.int64)})
        loaded.reset()
        follow(loaded, Oracle(small), 2, 1)


def test_a_recurrent_state_of_a_fixed_size_starts_as_zeros(target):
    network = parse(
        """g (float[1, B, 6] h, float[4, B, 5] x, int64[1] pick) => (next, y) {
        all, next = GRU <hidden_size = 6> (x, W, R, , , h)  y = Gather(all, pick) }""",
        W=random(1, 18, 5),
        R=random(1, 18, 6),
    )
    with compiled(network, target=target, state="next=h", dims={"B": "1..4"}) as loaded:
        for batch in (3, 2):
            hidden = np.zeros((1, batch, 6), np.float32)
            for seed in range(3):
                inputs = {"x": random(4, batch, 5, seed=seed), "pick": np.array([seed])}
                wanted = expected(network, inputs | {"h": hidden})
                assert_same(loaded.run(inputs), {"y": wanted["y"]})
                hidden = wanted["next"]
                with pytest.raises(PackageError, match="index is out of range"):
                    loaded.run(inputs | {"pick": np.array([4])})
                assert_same(loaded.get_state(), {"h": hidden})
            with pytest.raises(PackageError, match="each run replaces the state 'h'"):
                loaded.reset(keep=1)
            loaded.reset()


def test_a_host_program_appends_by_sizes_from_data(target):
    network = parse(
        """g (float[2, past] log, float[2, 5] x) => (longer, total) {
        top = ReduceMax <keepdims = 0> (x, first)  is_loud = Greater(top, zero)  loud = Compress <axis = 1> (x, is_loud)
        longer = Concat <axis = 1> (log, loud)  total = ReduceSum(longer) }""",
        first=[0],
        zero=np.float32(0),
    )
    log = np.zeros((2, 0), np.float32)
    with compiled(network, target=target, state="longer=log", dims={"past": "0..30"}) as loaded:
        for x in (random(2, 5), -np.ones((2, 5), np.float32), random(2, 5, seed=1), random(2, 5, seed=2)):
            wanted = expected(network, {"log": log, "x": x})
            assert_same(loaded.run({"x": x}), {"total": wanted["total"]})
            log = wanted["longer"]
        assert_same(loaded.get_state(), {"log": log})


def test_threads_take_turns_though_the_outputs_grow(tmp_path):
    text = "model m(x: f32[1], log: f32[past]) -> (y, seen) {\n y = concat(log, x, axis=0)\n seen = y + 0.5\n}"
    with load(compile(written(tmp_path / "m.sf", text), tmp_path / "p", state="y=log", dims={"past": "0..999"})) as log:
        lengths = []

        def append():
            lengths.extend(len(log.run({"x": np.ones(1, np.float32)})["seen"]) for _ in range(250))

        threads = [threading.Thread(target=append) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(lengths) == list(range(1, 1001))


@pytest.mark.long
@pytest.mark.usefixtures("opencl")
def test_queued_runs_keep_the_state_on_the_device(source):
    oracle = Oracle(DECODER)
    with load(compile(source, source.with_name("queued"), target="opencl", state=STATE, dims=DIMS)) as loaded:
        for count in (3, 1, 2):
            inputs = oracle.inputs(count)
            arrays = {name: loaded.to_device(array) for name, array in inputs.items()}
            with pytest.raises(PackageError, match="index is out of range"):
                loaded.enqueue(arrays | {"tokens": loaded.to_device(inputs["tokens"] + VOCABULARY)})
            assert_same({"logits": loaded.enqueue(arrays)["logits"].numpy()}, oracle.run(inputs))
        follow(loaded, oracle, 1)


def test_the_commands_take_a_model_with_state(source, tmp_path):
    lines = sketchfuse("compile", source, "-o", tmp_path / "p", *FLAGS).out.splitlines()
    assert lines[-1].startswith("  state that runs append to: past.0.key[1, 2, past, 32], ")
    assert sketchfuse("verify", source, *FLAGS).out.count("Agrees with the interpreter") == 2
    oracle = Oracle(DECODER)
    inputs = oracle.inputs(3)
    np.savez(tmp_path / "in.npz", **inputs)
    np.savez(tmp_path / "out.npz", **oracle.run(inputs), **{"present.0.key": oracle.cache["past.0.key"]})
    for subject in ([tmp_path / "p"], [source, *FLAGS]):
        sketchfuse("verify", *subject, "--input", tmp_path / "in.npz", "--expect", tmp_path / "out.npz")
    assert "present.0.key f32[1, 2, 3, 32]" in sketchfuse("run", tmp_path / "p", "--input", tmp_path / "in.npz").out
    timed = sketchfuse("bench", tmp_path / "p", "--dim", "past=40", "--dim", "new=1", "--rounds", 1, "--profile")
    assert "mask i64[1, 41]" in timed.err
    assert "Small sizes have another" in sketchfuse("explain", source, *FLAGS).err


def test_sixty_inputs_are_summarised(tmp_path):
    names = [f"x{number}" for number in range(60)]
    text = model(", ".join(f"{name}: f32[2]" for name in names), f"y = {' + '.join(names)}")
    said = sketchfuse("compile", written(tmp_path / "m.sf", text), "-o", tmp_path / "p").out
    assert "x0[2] and 59 more like it on" in said
    assert "seeded ones: x0 f32[2] and 59 more like it." in sketchfuse("run", tmp_path / "p").err


@pytest.mark.long
def test_tuning_and_ablation_replay_the_same_step(tmp_path):
    flags = [written(tmp_path / "m.sf", LOG), "--state", "y=log", "--dim", "past=0..6", "--dim", "new=1..4"]
    assert "warning" not in sketchfuse("tune", *flags, "-o", tmp_path / "log", "--trials", 2).err
    np.save(tmp_path / "long.npy", random(9, 3))
    assert "--input: the model takes" in refusal(
        "tune", *flags, "-o", tmp_path / "log2", "--input", f"x={tmp_path}/long.npy"
    )
    sketchfuse("ablate", *flags, "--variant", "--fusion none", "--rounds", 1)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("y", "is not OUTPUT=INPUT"),
        ("*=log", "must have as many *"),
        ("z=log", "no output matches 'z'; the model has 'y'"),
        ("y=logs", "no input 'logs' for the output 'y'; did you mean 'log'?"),
    ],
)
def test_a_wrong_pairing_is_named(tmp_path, state, message):
    path = written(tmp_path / "m.sf", LOG)
    assert message in refusal("explain", path, "--state", state, "--dim", "past=0..6", "--dim", "new=2")


def test_what_cannot_be_a_state_is_refused(tmp_path):
    path = written(tmp_path / "m.sf", LOG)
    for state, dims, message in (
        ("y=log", {"past": 4, "new": 2}, "give the axis that grows a range"),
        (["y=log", "y=x"], LOG_DIMS, "cannot become both 'x' and 'log'"),
    ):
        with pytest.raises(UserError, match=message):
            compile(path, tmp_path / "p", state=state, dims=dims)
    with pytest.raises(UserError, match="a compiled function keeps nothing"):
        jit(np.tanh, state="y=x")
    with load(compile(path, tmp_path / "p", dims=LOG_DIMS)) as stateless:
        stateless.reset()
        assert stateless.get_state() == {}
        with pytest.raises(PackageError, match="has no state"):
            stateless.reset(keep=1)
