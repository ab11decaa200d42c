"""Bad `.sf` input gets one message that names the place and the remedy."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sketchfuse.compiler.frontends.sf import limits, parse_sf, read_sf
from sketchfuse.ir import UserError
from sketchfuse.ir.verifier import verify


def refusal(text, **options):
    with pytest.raises(UserError) as caught:
        parse_sf(text, path="net.sf", **options)
    return str(caught.value)


def model(body):
    return f"model m(x: f32[1, 4, 6, 6], i: i32[4]) -> (y) {{\n{body}\n}}"


def test_a_message_shows_the_line_and_the_calls_that_led_there():
    text = "block f(x) -> y {\n\ty = x + sigmiod(x)\n}\n" + model("y = f(x)")
    first, *rest = refusal(text).split("\n")
    assert first.startswith("net.sf:2:10: unknown operator 'sigmiod'; did you mean 'sigmoid'")
    assert rest == ["  y = x + sigmiod(x)", "          ^", "  in 'f', called on line 5"]


@pytest.mark.parametrize(
    ("body", "column", "words"),
    [
        ("y = relu(xx)", 10, "'xx' is not defined; did you mean 'x'?"),
        ("y = lrn(x, sise=3)", 12, "no attribute 'sise'; did you mean 'size'?"),
        ("y = lrn(x)", 5, "needs the attribute size"),
        ("y = lrn(x, size=2.5)", 17, "size takes a whole number, not 2.5"),
        ("y = lrn(x, size=true)", 17, "size takes a whole number"),
        ("y = lrn(x, size=3, mode=acros)", 25, "mode takes across or within"),
        ("y = lrn(x, size=3, size=3)", 20, "given twice"),
        ("y = lrn(x, size=x)", 17, "cannot be the tensor"),
        ("y = cast(x, to=float)", 16, "an element type"),
        ("y = transpose(x, order=0, 1)", 27, "needs [brackets]"),
        ("y = x + i", 7, "element types differ"),
        ("y = i * 0.5", 7, "i32 cannot hold 0.5"),
        ("y = x * 1e39", 7, "f32 cannot hold"),
        ("y = conv2d(x)", 5, "takes the operands (x, weights, [bias])"),
        ("y = x[0]", 5, "use slice or gather"),
        ("y = x * (1 / 0)", 12, "does not apply to 1 and 0"),
        ("y, z = relu(x)", 1, "2 names cannot share"),
        ("y = weight f32[3]", 5, "pass --weights"),
        ("y = weight float[3]", 12, "unknown element type"),
        ("y = weight f32[6 / 2] seeded", 16, "divide with //"),
        ("y = weight f32[1] seeded; y = weight f32[1] seeded", 31, "declared twice"),
        ("y = constant f32[2, 2] [1, 2, 3]", 24, "expected a list of 4"),
        ("y = x +", 8, "expected a value, but found the end of the line"),
        ("y = relu(x x)", 12, "expected ')' or ','"),
        ("y = x // note", 10, "not defined"),
        ("// note", 1, "a comment starts with '#'"),
        ("in = x", 1, "reserved word"),
        ('y = "x', 5, "never closes"),
        (r'y = "\q"', 5, "bad escape"),
        ("y = “x”", 5, "unexpected character"),
        ("for k in 3 {}", 10, "range(3)"),
    ],
)
def test_a_bad_statement_is_pointed_at(body, column, words):
    message = refusal(model(body))
    assert message.startswith(f"net.sf:2:{column}: ")
    assert words in message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no model"),
        ("modle m() -> (y) {}", "did you mean 'model'"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (model("y = x")[:-1], "'{' never closes"),
        (model("y = relu(x\nz = y"), "'(' on line 2 is still open"),
        (model("y = x") + "}", "expected one of model"),
        (model("z = x"), "'y' is not defined"),
        (model("y = 3"), "expected a tensor"),
        (model("y = x") + "\n" + model("y = x"), "one model"),
        ("model m(x: f32[N]) -> (x) {}", "--dim N=1"),
        ("model m(x: f32[1], x: f32[1]) -> (x) {}", "already declared"),
        ("model m(x: f32[1]) -> (x: f32[2]) {}", "is f32[1], not f32[2]"),
        ("dim N = 1..4\n" + model("y = x"), "in no input's shape"),
        ('weights "../w.npz"\n' + model("y = x"), "beside this one"),
        ("block f(x) -> y { y = x }\n" + model("y = f(x=typo)"), "net.sf:3:9: 'typo' is not defined"),
    ],
)
def test_a_bad_file_is_explained(text, words):
    assert words in refusal(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (model("y = " + "relu(" * 5000 + "x" + ")" * 5000), "100 deep"),
        ("block f(x) -> y { y = f(x) }\n" + model("y = f(x)"), "100 deep"),
        (model("for k in range(10 ** 18) {}"), "a range is limited"),
        (model("for j in range(999) { for k in range(999) {} }"), "steps to unroll"),
        (model("for k in range(999) { x = -relu(x) }"), "operators"),
        (model("n = 3; for k in range(99) { n = n * n }"), "2**64"),
        (model("y = x * 9 ** 9 ** 9"), "does not apply"),
        (model("a = [1]; for k in range(99) { a = [a, a] }"), "written out"),
        (model("y = weight f32[100000, 100000] seeded"), "4 GiB"),
        (model("y = broadcast(i, shape=[2 ** 60, 4])"), "1 TiB"),
        (model(f"y = reshape(i, shape=[{'1, ' * 20}4])"), "16 axes"),
    ],
    ids=lambda each: each[-30:],
)
def test_limits(monkeypatch, text, words):
    monkeypatch.setattr(limits, "STEPS", 20_000)
    monkeypatch.setattr(limits, "OPERATORS", 1000)
    message = refusal(text)
    assert words in message
    assert len(message) < 1000


def test_a_long_sum_is_not_nesting():
    assert len(parse_sf(model("y = x" + " + x" * 1500)).nodes) == 1500


def test_control_characters_do_not_reach_the_terminal():
    assert "\x1b" not in refusal(model('y = "\x1b[2J"  # \x1b[2J'))


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ({"conv.W": np.ones(2, np.float32)}, "has no 'conv.w'; did you mean 'conv.W'?"),
        ({"conv.w": np.ones(3, np.float32)}, "is f32[3] in the weights file, not f32[2]"),
        ({"conv.w": np.ones(2, np.int8)}, "is i8[2]"),
        ({"conv.w": np.full(2, 1e300)}, "cannot hold"),
    ],
)
def test_wrong_weights(stored, words):
    assert words in refusal(model("conv.w = weight f32[2] seeded"), weights=stored)


def test_unreadable_files(tmp_path):
    (tmp_path / "m.sf").write_text(model("w = weight f32[1]; y = w"))
    (tmp_path / "wide.sf").write_text(model("y = x"), "utf-16")
    np.savez(tmp_path / "pickled.npz", w=np.array([print], object))
    for name in ("cut.npz", "cut.safetensors"):
        (tmp_path / name).write_bytes((tmp_path / "pickled.npz").read_bytes()[:50])
    for source, weights, words in [
        ("wide.sf", "none.npz", "save it as UTF-8"),
        ("none.sf", "none.npz", "cannot read"),
        ("m.sf", "none.npz", "cannot read .*none.npz"),
        ("m.sf", "w.pt", "never opened"),
        ("m.sf", "pickled.npz", "plain arrays"),
        ("m.sf", "cut.npz", "damaged"),
        ("m.sf", "cut.safetensors", "damaged"),
    ]:
        with pytest.raises(UserError, match=words):
            read_sf(tmp_path / source, None, tmp_path / weights)


DEMO = (Path(__file__).parents[2] / "examples/demo.sf").read_text("utf-8")
TOKENS = re.findall(r"[\w.]+|->|//|\S|\n", re.sub("#.*", "", DEMO))


@given(
    st.lists(st.tuples(st.integers(0, len(TOKENS) - 1), st.sampled_from([*TOKENS, "", "-1", "nan", "[]"])), max_size=2)
)
def test_mutated_text_is_read_or_refused(changes):
    tokens = dict(enumerate(TOKENS)) | dict(changes)
    with contextlib.suppress(UserError):
        verify(parse_sf(" ".join(tokens.values())), "parsing")
