"""Branches, loops and recurrent layers, against ONNX Runtime."""

import itertools
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node
from onnx_models import (
    assemble,
    assert_imports_right,
    assert_same,
    compiled,
    expected,
    inputs_for,
    parse,
    random,
    side_by_side,
)

from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.compiler.frontends.sf import parse_sf, read_sf, write_sf
from sketchfuse.compiler.planning import Settings, plan_graph, run_passes
from sketchfuse.ir import UserError, host
from sketchfuse.ir.interpreter import interpret
from sketchfuse.ir.printer import to_text
from sketchfuse.runtime import PackageError

PAGE = Path(__file__).parents[2] / "docs/host.md"
NUMBERS = {"zero": 0, "one": 1, "three": 3, "first": [0], "second": [1], "yes": True, "half": np.float32(0.5)}
NUMBERS |= {"nought": np.float32(0), "ten": np.float32(10), "w": random(5, 5) / 3}
BODY = "body = b (int64 i, bool go, float[?, ?] h)"

GRAPHS = {
    "branches of two shapes": """(float[N, 5] x) => (y, z) {
        s = ReduceSum <keepdims = 0> (x)  c = Greater(s, nought)  e = Exp(x)
        t, z = If (c) <
            then_branch = a () => (p, q) { p = Concat <axis = 0> (x, e)  q = Identity(x) },
            else_branch = b () => (r, k) { r = MatMul(e, w)  k = Identity(w) }>
        y = Softmax <axis = 0> (t) }""",
    "a branch on a size": """(float[N, 5] x) => (y) {
        n = Size(x)  c = Greater(n, three)  m = Mod(n, three)  d = Equal(m, one)
        y = If (d) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }> }""",
    "a counted loop": f"""(float[N, 5] x) => (y, rows) {{
        s = Shape(x)  n = Gather(s, zero)
        y, rows = Loop (n, , x) <{BODY} => (go, next, row) {{
            r = Gather(x, i)  p = MatMul(h, w)  a = Add(p, r)  next = Tanh(a)  row = ReduceMax(next, first) }}> }}""",
    "values that swap": """(float[N, 5] x) => (y, z) {
        e = Exp(x)
        y, t = Loop (three, yes, x, e) <body = b (int64 i, bool go, float[?, ?] p, float[?, ?] q) => (bool g, u, v) {
            g = Identity(go)  u = Identity(q)  v = Add(p, q) }>
        z = Add(t, e) }""",
    "until a condition": f"""(float[N, 5] x) => (y, sums) {{
        a = Abs(x)  s = ReduceSum <keepdims = 0> (a)  c = Less(s, ten)
        y, sums = Loop (, c, a) <{BODY} => (more, next, total) {{
            next = Add(h, half)  total = ReduceSum <keepdims = 0> (next)  more = Less(total, ten) }}>
        }}""",
    "a count from data": f"""(float[N, 5] x, int64 n) => (y) {{
        y = Loop (n, yes, x) <{BODY} => (go, next) {{ f = Cast <to = 1> (i)  next = Add(h, f) }}> }}""",
    "a value that grows": f"""(float[N, 5] x) => (y) {{
        y = Loop (three, yes, x) <{BODY} => (go, next) {{
            m = ReduceMean(h, first)  p = MatMul(m, w)  next = Concat <axis = 0> (h, p) }}> }}""",
    "nested": f"""(float[N, 5] x) => (y) {{
        y = Loop (three, yes, x) <{BODY} => (go, next) {{
            inner = Loop (i, yes, h) <body = c (int64 j, bool on, float[?, ?] k) => (on, m) {{ m = MatMul(k, w) }}>
            s = ReduceSum <keepdims = 0> (inner)  d = Less(s, nought)
            next = If (d) <
                then_branch = t () => (p) {{ p = Add(inner, x) }}, else_branch = e () => (q) {{ q = Neg(h) }}>
        }}> }}""",
    "scan": """(float[5] h, float[N, 5] x, float[5, N] z) => (last, y) {
        last, y = Scan (h, x, z) <num_scan_inputs = 2, scan_input_axes = [0, 1], scan_input_directions = [0, 1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[5] s, float[5] u, float[5] v) => (float[5] n, float[5] o) {
                p = Mul(s, u)  n = Add(p, v)  o = Sub(n, s) }> }""",
    "sequences": """(float[N, 5] x) => (y, z) {
        parts = SplitToSequence <axis = 1, keepdims = 0> (x)  fewer = SequenceErase(parts, one)
        none = SequenceEmpty()  n = SequenceLength(fewer)
        all = Loop (n, yes, none) <body = b (int64 i, bool go, seq(float[?]) s) => (go, seq(float[?]) t) {
            p = SequenceAt(fewer, i)  e = Exp(p)  t = SequenceInsert(s, e, zero) }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)  z = SequenceAt(parts, three) }""",
}
MODELS = {name: parse(f"g {text}", **NUMBERS) for name, text in GRAPHS.items()}
OPTIONS = {"dims": {"N": "1..9"}, "data_bound": 16}


def runs(model):
    return (inputs_for(model, seed, N=size) for seed, size in enumerate((1, 9, 2, 1, 5, 8)))


def flattened_if_empty(outputs):
    """ONNX Runtime cannot tell the shape of a row that was never made."""
    return {name: array if array.size else array.ravel() for name, array in outputs.items()}


@pytest.mark.parametrize("name", MODELS)
def test_the_interpreter(name):
    graph = read_onnx(MODELS[name], *Options(**OPTIONS).bindings)
    for inputs in runs(MODELS[name]):
        assert_same(*map(flattened_if_empty, (interpret(graph, inputs), expected(MODELS[name], inputs))))


@pytest.mark.parametrize("name", MODELS)
def test_the_text_reads_back(name, tmp_path):
    graph = read_onnx(MODELS[name], *Options(**OPTIONS).bindings)
    write_sf(graph, tmp_path / "model.sf")
    inputs = inputs_for(MODELS[name], N=2)
    assert_same(interpret(read_sf(tmp_path / "model.sf"), inputs), interpret(graph, inputs), 0)


def test_compiled(target):
    """A device's compiler is slow, so it gets only as many as use every step of a host program."""
    names = MODELS if target == "cpu" else ("branches of two shapes", "until a condition", "a value that grows")
    model = side_by_side({name: MODELS[name] for name in names})
    with compiled(model, target=target, **OPTIONS) as package:
        for inputs in runs(model):
            assert_same(*map(flattened_if_empty, (package.run(inputs), expected(model, inputs))))
        times = package.profile(inputs)
        assert any(each.seconds > 0 for each in times)
        assert any(each.seconds == 0 for each in times), "a branch that was not taken"


def test_the_manuals_example():
    source, program = re.findall(r"^```text\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)
    graph = parse_sf(source)
    assert interpret(graph, {"x": np.full(8, 5, np.float32)})["rows"][:, 0].tolist() == [2.5, 1.25, 0.625]
    assert program in to_text(run_passes(graph, Settings()))


def test_a_loop_that_passes_its_bound_is_an_error():
    model = MODELS["until a condition"]
    with pytest.raises(UserError, match="no shape bounds it; give --data-bound"):
        read_onnx(model, *Options(dims={"N": 1}).bindings)
    with compiled(model, dims={"N": 1}, data_bound=3) as package:
        with pytest.raises(PackageError, match=r"'Loop_3' computes a size of 4, but .* 0 to 3; .*--data-bound"):
            package.run({"x": np.zeros((1, 5), np.float32)})
        assert package.run({"x": np.full((1, 5), 0.5, np.float32)})["sums"].tolist() == [5, 7.5, 10]


def test_a_loop_that_never_ends_can_be_interrupted(target):
    class Alarm(Exception):
        pass

    def ring(*_):
        raise Alarm

    model = parse(f"g (float[1, 5] x, bool c) => (y) {{ y = Loop (, c, x) <{BODY} => (go, n) {{ n = Neg(h) }}> }}")
    x, before = random(1, 5), signal.signal(signal.SIGALRM, ring)
    try:
        with compiled(model, target=target) as package:
            for _ in range(2):
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                with pytest.raises(Alarm):
                    package.run({"x": x, "c": np.array(True)})
            assert_same(package.run({"x": x, "c": np.array(False)}), {"y": x})
    finally:
        signal.signal(signal.SIGALRM, before)


def recurrent(kind, steps=4, batch=3, size=7, extras="B", **attributes):
    gates, ways = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind], 1 + (attributes.get("direction") == "bidirectional")
    weights = {"W": random(ways, gates * size, 6), "R": random(ways, gates * size, size) / 2}
    weights |= {"B": random(ways, 2 * gates * size), "P": random(ways, 3 * size)}
    inputs = {"X": random(steps, batch, 6), "L": np.arange(batch, dtype=np.int32) * 2 % (steps + 1)}
    inputs |= {"H": random(ways, batch, size), "C": random(ways, batch, size, seed=1)}
    names = [name if name in f"XWR{extras}" else "" for name in "XWRBLHCP"[: 8 if kind == "LSTM" else 6]]
    outputs = ["y", "h", "c"][: 2 + (kind == "LSTM")]
    inputs, weights = ({name: each[name] for name in names if name in each} for each in (inputs, weights))
    return assemble([make_node(kind, names, outputs, hidden_size=size, **attributes)], inputs, outputs, weights), inputs


FORMS = [
    *(
        (kind, {"direction": direction, "extras": extras})
        for kind, direction, extras in itertools.product(
            ("RNN", "GRU", "LSTM"), ("forward", "reverse", "bidirectional"), ("", "BLHCP")
        )
    ),
    ("GRU", {"linear_before_reset": 1, "extras": "BH"}),
    (
        "GRU",
        {"clip": 0.7, "activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]},
    ),
    ("LSTM", {"input_forget": 1, "clip": 0.9}),
    ("LSTM", {"steps": 1, "extras": "BHC"}),
    ("RNN", {"activations": ["ScaledTanh"], "activation_alpha": [2.0], "activation_beta": [0.5]}),
]


@pytest.mark.parametrize(("kind", "settings"), FORMS, ids=str)
def test_recurrent_forms(kind, settings):
    assert_imports_right(*recurrent(kind, **settings))


def over_ranges(model):
    for axis, name in enumerate("TB"):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    return model


def test_recurrent_layers_compiled(target):
    layers = {
        "lstm": recurrent("LSTM", size=19, direction="bidirectional"),
        "gru": recurrent("GRU", direction="reverse"),
    }
    model = side_by_side({name: over_ranges(layer) for name, (layer, _) in layers.items()})
    with compiled(model, target=target, dims={"T": "1..40", "B": "1..5"}) as package:
        for steps, batch in ((1, 1), (40, 5), (7, 2)):
            inputs = inputs_for(model, T=steps, B=batch)
            assert_same(package.run(inputs), expected(model, inputs))


@pytest.mark.parametrize(("kind", "settings"), [("LSTM", {}), ("GRU", {"linear_before_reset": 1}), ("RNN", {})])
@pytest.mark.parametrize(("batch", "size"), [(1, 128), (8, 50)])
def test_a_recurrent_step_is_one_kernel(kind, settings, batch, size):
    plan = plan_graph(read_onnx(recurrent(kind, 20, batch, size, **settings)[0]), cpu_target("x86-64-v3"))
    (loop,) = (each for each in plan.graph.program if isinstance(each, host.Repeat))
    assert [len(plan.blocks[each.block]) for each in loop.body if isinstance(each, host.Run)] == [1]
