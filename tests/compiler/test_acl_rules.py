"""Each of ACL's rules refuses under `acl`, in a sketch and in the fusion pass; ours accept most of the same."""

import numpy as np
import pytest

from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.compiler import Context, FusionError
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.fusion.policies import POLICIES
from sketchfuse.compiler.planning import Settings, plan_graph
from sketchfuse.ir import ops

CONV = ops.Conv2d(pad=1, layout="NHWC")


class Scene:
    def __init__(self, rules, batch=1):
        self.context = Context(rules=rules)
        self.sketch = self.context.sketch()
        self.add = self.sketch.add
        self.count = 0
        self.x, self.w = self.tensor(batch, 6, 6, 8), self.tensor(8, 3, 3, 8)

    def tensor(self, *shape):
        self.count += 1
        return self.context.tensor(f"t{self.count}", "f32", shape)

    def conv(self):
        return self.add(CONV, self.x, self.w)


def swish(scene):
    t = scene.conv()
    return ops.Mul(), t, scene.add(ops.Sigmoid(), t)


def branch(scene):
    t = scene.conv()
    scene.add(ops.Sigmoid(), t)
    return ops.Tanh(), t


def long_chain(scene):
    t = scene.x
    for _ in range(31):
        t = scene.add(ops.Tanh(), t)
    scene.sketch.output("y", t)
    return ops.Tanh(), t


def batch_norm(scene):
    return ops.BatchNorm(), scene.conv(), *(scene.tensor(6) for _ in range(4))


@pytest.mark.parametrize(
    ("step", "rule", "ours"),
    [
        (swish, "acl-chain", True),
        (branch, "acl-chain", True),
        (lambda s: (ops.Add(), *[s.conv()] * 2), "acl-chain", True),
        (lambda s: (s.add(ops.Tanh(), s.x) and ops.Sigmoid(), s.x), "acl-chain", True),
        (long_chain, "acl-size", True),
        (lambda s: (ops.Tanh(), s.add(ops.Softmax(), s.x)), "acl-unfusable", True),
        (lambda s: (ops.Softmax(), s.add(ops.Tanh(), s.x)), "acl-simple", True),
        (lambda s: (CONV, s.add(ops.Tanh(), s.x), s.w), "acl-simple", True),
        (lambda s: (ops.Reshape((36, 8)), s.conv()), "acl-simple", True),
        (lambda s: (ops.Reorg(2, "NHWC"), s.conv()), "acl-simple", True),
        (lambda s: (ops.Tanh(), s.add(ops.Lrn(3, workspace=True), s.x)[0]), "acl-destination", True),
        (lambda s: (ops.Add(), s.add(ops.Tanh(), s.tensor(8)), s.x), "acl-shape", True),
        (lambda s: (ops.Add(), s.conv(), s.tensor(2, 6, 6, 8)), "acl-shape", True),
        (batch_norm, "acl-layout", True),
        (lambda s: (ops.Add(), s.conv(), s.tensor(6, 8)), "acl-broadcast", True),
    ],
)
def test_a_rule_refuses(step, rule, ours):
    scene = Scene("acl")
    arguments = step(scene)
    verdict = scene.sketch.check(*arguments)
    assert (bool(verdict), verdict.rule) == (False, rule)
    with pytest.raises(FusionError) as caught:
        scene.add(*arguments)
    assert caught.value.verdict == verdict
    assert verdict.reason in str(caught.value)
    scene = Scene("ours")
    assert bool(scene.sketch.check(*step(scene))) == ours


@pytest.mark.parametrize(("batch", "rule"), [(1, ""), (2, "acl-broadcast")])
def test_a_per_channel_operand_fuses_only_for_one_image(batch, rule):
    scene = Scene("acl", batch)
    assert scene.sketch.check(ops.Add(), scene.conv(), scene.tensor(8)).rule == rule


def test_outputs_do_not_advance_the_chain_and_types_may_change():
    scene = Scene("acl")
    t = scene.conv()
    scene.sketch.output("middle", t)
    scene.sketch.output("y", scene.add(ops.Cast("f16"), scene.add(ops.Clamp(0, 1), t + scene.x)))
    outputs = scene.sketch.configure().run({t.name: np.full(t.shape, 0.5, np.float32) for t in (scene.x, scene.w)})
    assert outputs["middle"][0, 2, 2, 0] == 18
    np.testing.assert_array_equal(outputs["y"], np.ones((1, 6, 6, 8), np.float16), strict=True)


@pytest.mark.parametrize(
    ("body", "kernels", "rules"),
    [
        ("a = c + x; y = clamp(a, min=0)", [{"c", "a", "y"}], set()),
        ("s = sigmoid(c); y = c * s", [{"c", "s"}, {"y"}], {"acl-chain"}),
        ("y = swish(c)", [{"c", "y"}], set()),
        ("y = c + c", [{"c"}, {"y"}], {"acl-chain"}),
        ("r = reshape(c, shape=[-1, 8]); y = tanh(r)", [{"c"}, {"r", "y"}], {"acl-simple"}),
        ("s = softmax(c); y = tanh(s)", [{"c"}, {"s"}, {"y"}], {"acl-unfusable"}),
    ],
)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_fusion_pass_follows_the_same_rules(body, kernels, rules, layout):
    graph = parse_sf(f"""model m(x: f32[1, 8, 8, 8]) -> (y) {{
        w = weight f32[8, {"8, 1, 1" if layout == "NCHW" else "1, 1, 8"}] seeded
        c = conv2d(x, w, layout={layout}); {body} }}""")
    plan = plan_graph(graph, cpu_target("x86-64-v3"), Settings(POLICIES["acl"]))
    assert [set(step.origins) for step in plan.steps] == kernels
    assert rules <= {decision.verdict.rule for decision in plan.decisions}
