"""Which sketches form, and why the others do not. Each expected sketch is listed by what it stores."""

import re

import pytest
from kernels import check, plan_of, templates

from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.codegen.emission import tensor_expression
from sketchfuse.codegen.program import Space
from sketchfuse.compiler.fusion.grouping import Grouping
from sketchfuse.compiler.fusion.kinds import kinds_in
from sketchfuse.compiler.fusion.policies import POLICIES, Policy
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.sketch import Memory

WEIGHTS = (
    "w = weight f32[16, 16, 1, 1] seeded; v = weight f32[16, 16, 1, 1] seeded; scale = weight f32[16, 1, 1] seeded"
)


def model(body, outputs="y", inputs="x: f32[1, 16, 9, 9]"):
    return f"model m({inputs}) -> ({outputs}) {{\n" + f"{WEIGHTS}; {body}".replace("; ", "\n") + "\n}"


def stored(plan):
    return [" ".join(value.name for value in step.sketch.outputs) for step in plan.steps]


def refusals(plan):
    return {decision.value.name: decision.verdict.rule for decision in plan.decisions}


@pytest.mark.parametrize(
    ("body", "outputs", "kinds"),
    [
        ("c = conv2d(x, w); y = relu(c * sigmoid(c) + x)", "y", {"epilogue"}),
        ("c = conv2d(x, w); y = relu(c)", "c, y", {"epilogue"}),
        ("y = reshape(transpose(relu(conv2d(x, w)), order=[0, 2, 3, 1]), shape=[81, 16]) + 1", "y", {"epilogue"}),
        ("a = exp(x); y = a * tanh(a); z = a + y", "y, z", {"elementwise"}),
        ("y = conv2d(relu(x * scale), w, pad=1)", "y", {"prologue"}),
        ("y = softmax(x * scale, axis=1) + x", "y", {"reductions"}),
        ("y = x * sigmoid(pool2d(x, kind=average))", "y", {"reductions"}),
        ("y = lrn(relu(x), size=5) + 1", "y", {"prologue", "epilogue"}),
        ("y = relu(conv2d(x, w)); z = tanh(conv2d(x, v))", "y, z", {"siblings", "epilogue"}),
        (
            "g = reshape(x, shape=[1, 4, 324]); d = g - reduce(g, kind=sum, axes=[2]) / 324; "
            "y = reshape(d / sqrt(reduce(d * d, kind=sum, axes=[2]) / 324 + 0.001), shape=[1, 16, 9, 9]) * scale",
            "y",
            {"reductions"},
        ),
    ],
)
def test_one_kernel(body, outputs, kinds):
    (step,) = check(model(body, outputs)).steps
    assert kinds_in(step.sketch) == kinds
    stages = re.findall(r'sblock\("([^"]+)"\)', tensor_expression(step))
    assert stages == ["root", *(node.output.name.replace(".", "_") for node in step.sketch.nodes)]


@pytest.mark.parametrize(
    ("body", "outputs", "rule"),
    [
        ("c = conv2d(x, w); y = conv2d(c, k, pad=1, stride=2)", "c, y", "overlap"),
        ("c = conv2d(x, w); y = cumulative_sum(c, axis=1)", "y", "scan"),
        ("c = conv2d(k, w); y = conv2d(x, c)", "y", "weights"),
        ("c = conv2d(x, w); y = conv2d(c, v, pad=1)", "y", "padding"),
        ("c = conv2d(x, w); y = conv2d(c, v, stride=2); z = reduce(c, kind=sum, axes=[1])", "y, z", "one-domain"),
    ],
)
def test_a_refused_edge_names_its_rule(body, outputs, rule):
    def propose(grouping):
        assert grouping.propose(*grouping.groups).verdict.rule == rule

    plan_of(model(body, outputs, "x: f32[1, 16, 9, 9], k: f32[16, 16, 3, 3]"), fusion=Policy("propose", propose))


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        ("c = conv2d(x, w); y = c + big", {"depth-first"}),
        ("c = conv2d(x, w); y = c + transpose(c, order=[0, 1, 3, 2])", {"depth-first"}),
        ("c = conv2d(x, w); y = exp(slice(c, axis=1, start=0, count=4))", {"depth-first"}),
        ("c = reduce(x, kind=sum, axes=[1]); y = reduce(x - c, kind=sum, axes=[2])", {"reductions"}),
        ("y = softmax(conv2d(x, w), axis=1)", {"reductions"}),
        ("y = conv2d(x, w) * conv2d(x, v)", {"siblings", "epilogue"}),
    ],
)
def test_what_one_domain_cannot_hold_takes_several_stages(body, kinds):
    (step,) = check(model(body, inputs="x: f32[1, 16, 9, 9], big: f32[3, 16, 9, 9]"), fusion=POLICIES["most"]).steps
    assert (step.job.form, kinds_in(step.sketch)) == (Form.COMPOUND, kinds)


def test_a_merge_that_would_close_a_cycle_is_refused():
    plan = check(
        model("a = exp(x); b = softmax(conv2d(a, w), axis=1); y = b + reshape(a, shape=[1, 16, 9, 9])"),
        disable=frozenset({"prologue", "reductions"}),
    )
    assert "cycle" in refusals(plan).values()


def test_the_search_for_cycles_grows_in_step_with_the_readers_of_one_tensor(monkeypatch):
    def links_walked(readers):
        links = []

        def counted_walk(*arguments):
            for link in walk(*arguments):
                links.append(link)
                yield link

        monkeypatch.setattr(Grouping, "_walk", counted_walk)
        sums = (f"w{n} = weight f32[16, 16, 1, 1] seeded; y = y + conv2d(e, w{n})" for n in range(readers))
        plan_of(model("; ".join(("e = exp(x); y = x", *sums))))
        return len(links)

    walk = Grouping._walk
    assert links_walked(160) < 5 * links_walked(40)


def test_tensors_are_user_auxiliary_or_virtual():
    plan = plan_of(model("c = conv2d(x, w); r = relu(c); y = softmax(r, axis=1)"), disable=frozenset({"reductions"}))
    sketch = plan.steps[0].sketch
    memory = {value.name: sketch.memory(value, plan.graph) for value in (*sketch.inputs, *sketch.producers)}
    assert memory == {"x": Memory.USER, "w": Memory.USER, "c": Memory.VIRTUAL, "r": Memory.AUXILIARY}


def test_concatenations_nest_in_one_storage_and_copy_nothing():
    body = (
        "a = conv2d(x, w); b = exp(x); ab = concat(a, b, axis=1); "
        "c = softmax(ab, axis=1); y = tanh(concat(a, b, c, axis=1))"
    )
    plan = check(model(body))
    assert sorted(stored(plan)) == ["a", "b", "c", "y"]
    assert len({view.storage for view in plan.views.values() if view.storage.space is Space.ARENA}) == 1


def test_none_gives_each_operator_a_kernel():
    body = "c = conv2d(x, w); r = relu(c); t = transpose(r, order=[0, 1, 3, 2]); y = softmax(t)"
    plan = check(model(body), fusion=POLICIES["none"])
    assert [step.origins for step in plan.steps] == [("c",), ("r",), ("t",), ("y",)]


def test_depth_first_is_chosen_only_once_the_tensor_between_leaves_the_cache():
    def chosen(size):
        body = (
            "u = weight f32[192, 16, 1, 1] seeded; d = weight f32[192, 1, 3, 3] seeded; "
            "y = depthwise_conv2d(relu(conv2d(x, u)), d, pad=1, stride=2)"
        )
        return templates(plan_of(model(body, inputs=f"x: f32[1, 16, {size}, {size}]"), cpu_target("x86-64-v3")))

    assert (chosen(7), chosen(224)) == (["direct", "window"], ["pipeline"])


def test_attention_never_stores_its_scores():
    def plan(tokens):
        body = "q = exp(x); y = matmul(softmax(matmul(q, transpose(q, order=[0, 2, 1])) + mask), q)"
        return plan_of(model(body, inputs=f"x: f32[4, {tokens}, 64], mask: f32[{tokens}]"))

    short, long = plan(512), plan(5120)
    assert templates(long)[-1] == "pipeline"
    assert long.workspace_bytes == 10 * short.workspace_bytes == 4 * 5120 * 64 * 4


def test_a_chain_of_diamonds_is_written_out_once():
    body = "y = x; for i in range(30) {; y = tanh(y) * sigmoid(y) + y; }"
    assert len(check(model(body)).steps) == 1


def test_diamonds_over_index_maps_are_cut_before_they_double_too_often():
    body = (
        "y = x; for i in range(20) {; y = (y + transpose(reshape(y, shape=[1, 9, 16, 9]), order=[0, 2, 3, 1])) * 0.5; }"
    )
    assert 1 < len(check(model(body)).steps) <= 20
