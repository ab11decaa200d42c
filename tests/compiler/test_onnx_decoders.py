"""GroupQueryAttention and RotaryEmbedding, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_imports_right, assert_same, compiled, expected, fused, interpreted, parse, random

from sketchfuse.ir import UserError
from sketchfuse.runtime import PackageError

HEADS, SHARED, DEPTH = 6, 2, 32
ANGLES = random(40, DEPTH // 2) * 3
TABLES = np.cos(ANGLES), np.sin(ANGLES)
NARROW = tuple(np.ascontiguousarray(table[:, :8]) for table in TABLES)


def attention(lengths, new, past, *more, packed=False, total=None, **attributes):
    """`lengths` count each sequence's past and new tokens."""
    batch = len(lengths)
    parts = [random(batch, new, heads * DEPTH, seed=seed) for seed, heads in enumerate((HEADS, SHARED, SHARED))]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    cache = [None if past is None else random(batch, SHARED, past, DEPTH, seed=seed) for seed in (3, 4)]
    sizes = np.int32(lengths) - 1, np.array(total or max(lengths), np.int32)
    settings = {"num_heads": HEADS, "kv_num_heads": SHARED, **attributes}
    return fused("GroupQueryAttention", *parts, *cache, *sizes, *more, outputs=3, **settings)


CASES = {
    "a first prompt": attention([5, 5], 5, 0),
    "no past at all": attention([5], 5, None, scale=0.3),
    "a later prompt": attention([11], 4, 7, *TABLES, do_rotary=1),
    "a token": attention([8, 8], 1, 7, *TABLES, do_rotary=1, packed=True),
    "sequences of several lengths": attention([3, 8, 6], 1, 7, *TABLES, do_rotary=1, rotary_interleaved=1),
    "part of a head rotated": attention([9], 2, 7, *NARROW, do_rotary=1),
    "given positions": attention([9], 2, 7, *TABLES, np.array([[30, 2]]), do_rotary=1),
    "a window and a cap": attention([12], 5, 7, local_window_size=3, softcap=1.5),
    "a bias": attention([10], 3, 7, None, None, None, random(1, HEADS, 3, 10)),
    "sinks": attention([10], 3, 7, None, None, None, None, random(HEADS)),
    "a smooth softmax": attention([10], 3, 7, smooth_softmax=1),
    "a cache with room to spare": attention([6, 4], 1, 12),
    "rotating by heads": fused("RotaryEmbedding", random(2, 3, 5, DEPTH), np.array([7]), *TABLES),
    "rotating neighbours": fused(
        "RotaryEmbedding", random(2, 5, 3 * DEPTH), np.arange(10).reshape(2, 5) * 3, *TABLES, interleaved=1
    ),
    "rotating in part": fused(
        "RotaryEmbedding", random(1, 5, 3 * DEPTH), np.array([2]), *NARROW, num_heads=3, rotary_embedding_dim=16
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_meaning(name):
    assert_imports_right(*CASES[name])


def test_sequences_of_several_lengths_compile(target):
    model, inputs = CASES["sequences of several lengths"]
    with compiled(model, target=target) as package:
        assert_same(package.run(inputs), expected(model, inputs))
        with pytest.raises(PackageError, match="index is out of range"):
            package.run(inputs | {"x5": np.int32([2, 8, 5])})


def test_what_is_not_supported_is_named():
    with pytest.raises(UserError, match="its 'sliding_window_cache' is not supported"):
        interpreted(*attention([8], 1, 7, local_window_size=4, sliding_window_cache=1))


def test_with_a_state_one_sequence_is_appended_in_place(target):
    cache = f"float[1, {SHARED}, past, {DEPTH}]"
    model = parse(
        f"""g (float[1, new, {(HEADS + 2 * SHARED) * DEPTH}] x, int64[1, total] mask, {cache} k, {cache} v)
        => (y, k2, v2) <int64[1] across = {{1}}, int64 one = {{1}}> {{
        count = ReduceSum(mask, across)  last = Sub(count, one)  lengths = Cast <to = 6> (last)
        extents = Shape(mask)  extent = Gather(extents, one)  total = Cast <to = 6> (extent)
        y, k2, v2 = com.microsoft.GroupQueryAttention <num_heads = {HEADS}, kv_num_heads = {SHARED}, do_rotary = 1> (
            x, , , k, v, lengths, total, cos, sin) }}""",
        cos=TABLES[0],
        sin=TABLES[1],
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    dims = {"past": "0..30", "new": "1..9", "total": "past+new"}
    state = dict.fromkeys("kv", np.zeros((1, SHARED, 0, DEPTH), np.float32))
    with compiled(model, target=target, dims=dims, state=["k2=k", "v2=v"]) as package:
        assert [entry["axis"] for entry in package.manifest["state"]] == [2, 2]
        for count in (6, 1, 3, 1):
            mask = np.ones((1, state["k"].shape[2] + count), np.int64)
            inputs = {"x": random(1, count, (HEADS + 2 * SHARED) * DEPTH), "mask": mask}
            if mask.size > count:
                with pytest.raises(PackageError, match="index is out of range"):
                    package.run(inputs | {"mask": np.where(np.arange(mask.size), mask, 0)})
            wanted = expected(model, inputs | state)
            state = {"k": wanted.pop("k2"), "v": wanted.pop("v2")}
            assert_same(package.run(inputs), wanted)
        assert_same(package.get_state(), state)
