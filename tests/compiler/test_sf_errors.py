"""Bad `.sf` input gets one message that names the place and the remedy."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import event, given
from hypothesis import strategies as st
from kernels import assert_close, random_inputs
from onnx_models import parse, random

from sketchfuse.compiler.frontends.sf import limits, parse_sf, read_sf, syntax
from sketchfuse.compiler.frontends.sf.library import operators
from sketchfuse.compiler.passes.quantised import is_quantised
from sketchfuse.compiler.planning import Settings, run_passes
from sketchfuse.ir import DType, UserError, index, ops
from sketchfuse.ir.host import HostedGraph
from sketchfuse.ir.interpreter import interpret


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
    ids=lambda text: text[-30:],
)
def test_limits(monkeypatch, text, words):
    monkeypatch.setattr(limits, "STEPS", 20_000)
    monkeypatch.setattr(limits, "OPERATORS", 1000)
    message = refusal(text)
    assert words in message
    assert len(message) < 1000


MEASURING = """
    dim n = 0..5
    block measuring(x, k) -> y { m = measure(k, size=n); y = x * n }
    block using(x, k) -> y { y = x * n }
    model m(x: f32[5], k: i64[], c: bool[]) -> (y) {"""


@pytest.mark.parametrize(
    "body",
    [
        "early = x * n; y = early + measuring(x, k)",
        "unused = x * n; y = measuring(x, k)",
        "y = branch(c, x, k, then=measuring, otherwise=using)",
        "y = loop(x, k, body=measuring, carried=1, count=2) * n",
        "y = loop(x, k, body=using, carried=1, count=2, turn=n) * n",
        "y = loop(x, k, body=using, carried=1, count=n, turn=n)",
    ],
)
def test_a_dimension_is_refused_where_it_has_no_value(body):
    with pytest.raises(UserError, match="uses the dimension 'n', which is in no input's shape and has no value there"):
        run_passes(parse_sf(f"{MEASURING} {body} }}"), Settings())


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


SEEDS = {
    "demo": (Path(__file__).parents[2] / "examples/demo.sf").read_text("utf-8").replace("128", "8"),
    "declarations": r"""
        dim width = 4
        dim tokens = 1..6
        dim side = 2..8:2
        weights "net.npz"
        metadata author = "a \"b\"\n"
        block layer = "layer.onnx"
        model "for"("input:0": f32[tokens, width], image: f16[1, 2, side, 2 * side], k: f32[]) -> (
            "output:0": f32[tokens, tokens] = s, half, layer1.0.z = z) {
          w = weight f32[width, width]; steps = weight i32[2]
          s = softmax("input:0" @ w @ transpose("input:0", order=(1, 0)) / width ** 0.5 * k)
          half = slice(pool2d(image, kind=max, size=2, stride=2), axis=3, start=0, count=min(side // 2, 3))
          z = layer(gather("input:0", steps, axis=1)) - layer(x=slice("input:0", axis=1, start=1, count=2))
        }""",
    "expressions": """
        block dense(x, outputs, activation=relu, gain=[1, 2.5e-1]) -> (y, w) {
          w = weight f32[outputs, x.shape[-1]] seeded(seed=3, scale=0.5, mean=.1)
          y = activation(inner_product(x, w) * gain[1] + 1)
        }
        model m(x: f32[2, 6], i: i32[4]) -> (y, order, scale, picked) {
          for width, f in [[5, 2], (3, 1)] { x, w = dense(x, max(width % 4, f)) }
          for turn in range(1, 6, 2) { x, w = dense(-x, turn, activation=tanh) }
          nested = constant f32[2, 1] [[1], [-inf]]
          flat = constant f32[2, 1] [nan, 2]
          y = where(less(nested, flat), x % 2, clamp(x, min=none, max=6) ** 2)
          order = data_format_vec_permute(i, src=NHWC, dst=NCHW) / 2
          n, scale = lrn(reshape(x, shape=[1, 5, 2, 1]), size=3, mode=across, workspace=true)
          picked = concat(pad(arg_max(n, axis=1, last=false), before=[0, 0, 1, 0], after=[0, 0, 0, 0]),
            broadcast(iota(count=1), shape=[1, 1, 2, 1]), axis=2)
        }""",
    "branches": """
        dim N = 1..4
        dim rows = 0..8
        block twice(x, z) -> (y, z) { y = concat(x, z, axis=0) }
        block once(x, z) -> (y, x) { w = weight f32[3, 3] seeded; y = x @ w }
        model m(x: f32[N, 3], c: bool[]) -> (y, other) {
          t, other = branch(c, x, exp(x), then=twice, otherwise=once, shapes=[[rows, 3], [N, 3]])
          y = softmax(t, axis=0) / rows
        }""",
    "loops": """
        dim N = 1..4
        dim turn = 0..3
        dim steps = 0..16
        dim length = 1..9
        block add_row(sum, row, gain) -> (sum, row) { sum = sum + row * gain + turn }
        block halve(more, x) -> (again, half, half) {
          half = x / 2
          again = less(0.5, reshape(reduce(half, kind=max, axes=[0]), shape=[]))
        }
        block grow(x) -> y { y = concat(x, reduce(x, kind=sum, axes=0), axis=0) }
        model m(x: f32[N, 3], v: f32[3]) -> (total, copies, halves, grown) {
          total, copies = loop(v, x, exp(v), body=add_row, carried=1, scanned=1, count=N, turn=turn)
          yes = constant bool[] true
          more, last, halves = loop(yes, total, body=halve, carried=2, count=9, conditional=true, turns=steps)
          grown = loop(last, body=grow, carried=1, count=2, shapes=[[length]])
        }""",
    "sizes from data": """
        dim count = 0..5
        model m(x: f32[5], n: i64[], boxes: f32[1, 5, 4]) -> (top, spread, kept, noise) {
          m = measure(n, size=count)
          order = arg_sort(x, count=count, descending=true)
          top = gather(x, order) * count
          spread = scatter(x, order, top, kind=sum) + cast(extent(of=count) + m, to=f32)
          kept = suppress(boxes, reshape(x, shape=[1, 1, 5]), 0.5, 0, count=3)
          noise = seed() % 7 + cumulative_sum(iota(count=count), axis=0)
        }""",
    "quantised": """
        model m(x: f32[1, 2, 4, 4], a: u8[3, 4]) -> (y, z, sums, blocks) {
          zero = constant i8[] -3
          codes = quantize_linear(x, 0.05, zero)
          w = constant i8[2, 2, 1, 1] [1, -128, 127, 4]
          scales = constant f32[2] [0.5, 0.25]
          step = constant f32[] 0.05
          c = conv2d(dequantize_linear(codes, step, zero), dequantize_linear(w, scales, axis=0), pad=1)
          y = quantize_linear(pool2d(relu(c), kind=max, size=2), 0.1, to=u8)
          b, b_scale, b_zero = dynamic_quantize_linear(reshape(x, shape=[4, 8]))
          sums = matmul_integer(a, b, b_zero, b_zero)
          z = qlinear_conv(codes, step, zero, w, step, zero, step, zero, stride=2)
          nibbles = constant i4[4, 2] [-8, 7, 0, 1, 2, 3, 4, 5]
          by_block = constant bf16[2, 2] 0.5
          blocks = matmul(x, dequantize_linear(nibbles, by_block, axis=0, block_size=2, to=f32), activation_bits=8)
        }""",
}
"""Small models that between them use the whole language."""

TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"|\d*\.?\d+(?:e-?\d+)?|\w+(?:\.(?!shape)\w+)*|\.shape|\.\.|->|//|\*\*|\S|\n')
INFIX = ("+", "-", "*", "/", "//", "%", "**", "@")
ODD_NUMBERS = ("0", "1", "2", "3", "-1", "17", "0.5", "nan", "none", "[]")
LARGEST_INTERPRETED = 10_000
"""The elements of a tensor, or the turns of a loop."""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """For a text, beside the files that the seeds name."""
    folder = tmp_path_factory.mktemp("seeds")
    np.savez(folder / "net.npz", w=random(4, 4), steps=np.array([3, 1]))
    onnx.save(parse("g (float[N, 2] x) => (y) { y = MatMul(x, w) }", w=random(2, 2)), folder / "layer.onnx")
    return folder / "net.sf"


def tokens_of(text):
    return TOKEN.findall(re.sub("#.*", "", text))


def replacements(tokens, place):
    """Other tokens of the same kind, with which the text is often still a model. There are none for punctuation."""
    token, following = tokens[place], tokens[place + 1 : place + 2]
    dimensions = re.findall(r"dim (\w+)", " ".join(tokens))
    if token in INFIX:
        return INFIX
    if token in tuple(DType):
        return list(DType)
    if re.match(r"\.?\d", token) or token in dimensions:
        return [*ODD_NUMBERS, *dimensions]
    if following == ["("]:
        return sorted(operators()) if token in operators() else []
    variables = re.findall(r"\n (\w+) [=,]", " ".join(tokens[:place]))
    return [*variables, *dimensions] if token in ("x", *variables) and following != ["="] else []


@st.composite
def damaged_texts(draw):
    """A seed, in which a token or two are replaced or dropped, or a line has moved."""
    tokens = tokens_of(SEEDS[draw(st.sampled_from(list(SEEDS)))])
    for _ in range(draw(st.sampled_from([1, 1, 2]))):
        damage = draw(st.sampled_from(["alike", "alike", "alike", "any", "line"]))
        if damage == "alike":
            place = draw(st.sampled_from([place for place in range(len(tokens)) if replacements(tokens, place)]))
            tokens[place] = draw(st.sampled_from(replacements(tokens, place)))
        elif damage == "any":
            tokens[draw(st.integers(0, len(tokens) - 1))] = draw(st.sampled_from(["", *tokens]))
        else:
            lines = " ".join(tokens).split("\n")
            source = draw(st.integers(0, len(lines) - 1))
            lines.insert(max(source + draw(st.sampled_from([-2, -1, 1, 2])), 0), lines.pop(source))
            tokens = tokens_of("\n".join(lines))
    return " ".join(tokens)


def is_quick(graph):
    nodes = [node for part in graph.with_bodies() for node in part.nodes]
    counts = [node.operator.count for node in nodes if isinstance(node.operator, ops.Loop)]
    sizes = [value.type.elements for node in nodes for value in (*node.inputs, *node.outputs)]
    return None not in counts and all(index.largest(size) <= LARGEST_INTERPRETED for size in (*counts, *sizes))


def check_passes(graph):
    """The graph is verified after each pass. One with no host program and no rounding to codes keeps its results."""
    result = run_passes(graph, Settings())
    if is_quick(graph):
        inputs = random_inputs(graph, {symbol.name: symbol.sizes[-1] for symbol in graph.symbols})
        wanted = interpret(graph, inputs)
        if not isinstance(result, HostedGraph) and not is_quantised(result):
            assert_close(interpret(result, inputs), wanted, 1e-3)


@pytest.mark.parametrize("name", SEEDS)
def test_a_seed_is_a_valid_model(name, path):
    check_passes(parse_sf(" ".join(tokens_of(SEEDS[name])), path=path))


def test_the_seeds_use_the_whole_grammar():
    grammar = syntax._parser()
    used = {token.type for text in SEEDS.values() for token in grammar.lex(text)}
    assert {terminal.name for terminal in grammar.terminals} - used == set(grammar.ignore_tokens)
    forms = {tree.data for text in SEEDS.values() for tree in syntax.Text("", text).parse().iter_subtrees()}
    rules = {rule.alias or rule.origin.name for rule in grammar.rules if rule.alias or not rule.options.expand1}
    assert {rule for rule in rules if not rule.startswith("_")} <= forms


@given(damaged_texts())
def test_damaged_text_is_compiled_or_refused(path, text):
    outcome = "refused by the reader"
    try:
        graph = parse_sf(text, path=path)
        outcome = "refused later"
        check_passes(graph)
        outcome = "through the passes"
    except UserError:
        pass
    event(outcome)
