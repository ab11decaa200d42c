"""One small model for each way in which an OpenCL kernel is written, on sizes that no tile divides."""

import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
from kernels import ONE_KERNEL, assert_close, model, plan_of, random_inputs

from sketchfuse.codegen.build import build_variant
from sketchfuse.codegen.opencl import (
    Direct,
    Pipeline,
    Pointwise,
    Rows,
    Scan,
    SlidingWindow,
    Thin,
    Tiled,
    Winograd,
)
from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import Program
from sketchfuse.codegen.target.device import CPU, DESKTOP, MALI
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.ir import DType
from sketchfuse.ir.interpreter import interpret
from sketchfuse.runtime import load

RUN_EACH = """
import sys, pathlib, numpy
from sketchfuse.runtime import load
for folder in map(pathlib.Path, sys.argv[1:]):
    print(folder.name, file=sys.stderr, flush=True)
    with load(folder / "package", cache=False) as model:
        assert "Oclgrind" in model.device
        for inputs in folder.glob("inputs*"):
            numpy.savez(folder / inputs.name.replace("inputs", "simulated"), **model.run(dict(numpy.load(inputs))))
"""


@dataclass(frozen=True)
class Case:
    text: str
    schedule: object = None
    """If given, the whole model is one kernel with this schedule."""
    profile: object = DESKTOP
    sizes: tuple = ({},)
    tolerance: float = 2e-5
    settings: dict = field(default_factory=dict)

    def write(self, folder):
        """The package, with a file of inputs and one of expected outputs for each run."""
        graph = parse_sf(self.text)
        forced = {"fusion": ONE_KERNEL, "schedules": lambda job: self.schedule} if self.schedule else {}
        plan = plan_of(graph, self.profile, **forced, **self.settings)
        write_package(Program("model", {}, (build_variant(plan, "model"),)), folder / "package")
        for number, sizes in enumerate(self.sizes):
            inputs = random_inputs(graph, sizes, number)
            np.savez(folder / f"inputs{number}.npz", **inputs)
            np.savez(folder / f"expected{number}.npz", **interpret(graph, inputs))

    def check(self, folder, outputs_of):
        """`outputs_of` is given the number of a run."""
        for number in range(len(self.sizes)):
            assert_close(outputs_of(number), _arrays(folder, "expected", number), self.tolerance)


class Built:
    """Writes each of some cases to a folder of its own, when it is first needed."""

    def __init__(self, cases, root):
        self.cases, self.root = cases, root

    def folder(self, name):
        if not (self.root / name).exists():
            (self.root / name).mkdir()
            self.cases[name].write(self.root / name)
        return self.root / name

    def check_on_device(self, name):
        folder = self.folder(name)
        with load(folder / "package", cache=False) as package:
            self.cases[name].check(folder, lambda number: package.run(_arrays(folder, "inputs", number)))

    def check_under_oclgrind(self, names):
        if shutil.which("oclgrind") is None:
            pytest.skip("no Oclgrind; install it with `apt-get install oclgrind`")
        simulate([self.folder(name) for name in names])
        for name in names:
            self.cases[name].check(self.folder(name), partial(_arrays, self.folder(name), "simulated"))


def _arrays(folder, kind, number):
    with np.load(folder / f"{kind}{number}.npz") as file:
        return dict(file)


def simulate(folders):
    """Runs what cases have written under Oclgrind, which must find no fault, and saves its outputs beside them."""
    command = ["oclgrind", "--data-races", "--uniform-writes", "--check-api", sys.executable, "-c", RUN_EACH]
    finished = subprocess.run([*command, *folders], capture_output=True, text=True)
    # Oclgrind reports on standard error, here after the name of the case, and does not change the exit status.
    expected = [folder.name for folder in folders], 0
    assert (finished.stderr.splitlines(), finished.returncode) == expected, finished.stderr[:4000]


def convolution(x, w, settings="pad=1", dimensions=""):
    body = (
        f"w = weight f32[{w}] seeded; b = weight f32[{w.split(',')[0]}] seeded; y = relu(conv2d(x, w, b, {settings}))"
    )
    return model(f"x: f32[{x}]", body, dimensions=dimensions)


def attention(queries, keys, depth, features, dimensions=""):
    """A quarter of the keys are masked, by the logarithm of 0."""
    return model(
        f"q: f32[2, {queries}, {depth}], k: f32[2, {keys}, {depth}], v: f32[1, {keys}, {features}], m: i32[{keys}]",
        "hidden = log(cast(m, to=f32));"
        "y = matmul(softmax(matmul(q, transpose(k, order=[0, 2, 1])) * 0.3 + hidden), v) + 1",
        dimensions=dimensions,
    )


def chain(x, w, settings, second):
    body = f"w = weight f32[{w}] seeded; d = weight f32[{w.split(',')[0]}, 1, 3, 3] seeded"
    return model(
        f"x: f32[{x}]", f"{body}; c = relu(conv2d(x, w, {settings}) + 0.5); y = {second} * 2", dimensions=BATCH
    )


BATCH, TOKENS = "dim N = 1..3", "dim T = 1..40"
BATCHES, LENGTHS = ({"N": 1}, {"N": 2}), ({"T": 9}, {"T": 37})
NHWC = "pad=1, layout=NHWC"
SIBLINGS = model(
    "x: f32[9, 20]",
    "a = weight f32[20, 10] seeded; b = weight f32[20, 36] seeded; y = relu(matmul(x, a)); z = matmul(x, b) + 1",
    "y, z",
)
SCORES = model("a: f32[2, T, 6], b: f32[2, 6, T]", "y = matmul(a * 2, sigmoid(b))", dimensions=TOKENS)
NETWORK = model(
    "x: f32[1, 3, 18, 18]",
    "a = weight f32[24, 3, 3, 3] seeded; b = weight f32[22, 24, 3, 3] seeded; c = relu(conv2d(x, a, stride=2));"
    "y = mean(concat(conv2d(c, b, pad=1), c, axis=1), axes=[2, 3])",
)

CASES = {
    "pointwise": Case(
        model(
            "x: f32[N, 5, 6], b: f32[12, 1]",
            "y = transpose(pad(x, before=[0, 1, 3], after=[0, 2, 3]), order=[0, 2, 1]) + b;"
            "z = pad(y, before=[0, 0, 1], after=[0, 0, 3], mode=edge)",
            "z",
            BATCH,
        ),
        Pointwise(4, 32),
        sizes=BATCHES,
    ),
    "pointwise-padded-lanes": Case(
        model("x: f32[7, 9]", "y = pad(x, before=[1, 2], after=[0, 5])"), Pointwise(8, 16), CPU
    ),
    "pointwise-seven-lanes": Case(model("x: f32[7]", "y = pad(x, before=[0], after=[1])"), Pointwise(8, 16), CPU),
    "pointwise-gather": Case(model("x: f32[5, 4], at: i64[8]", "y = gather(x, at, axis=1)"), Pointwise(4, 8)),
    "scan": Case(model("x: i32[3, 7, 8]", "y = cumulative_sum(x * 3, axis=1)"), Scan(4, 4)),
    "rows-along": Case(model("x: f32[5, 300]", "y = softmax(x)"), Rows(4, 128, 2)),
    "rows-across": Case(model("x: f32[3, 37, 12]", "y = x - mean(x, axes=[1])"), Rows(4, 16, 4)),
    "rows-bounded": Case(model("x: f32[3, T]", "y = layer_norm(x)", dimensions=TOKENS), Rows(4, 8, 2), sizes=LENGTHS),
    "rows-alone": Case(model("x: i64[5, 6, 16]", "y = reduce(x, kind=max, axes=[0, 2])"), Rows(8, 1, 4), CPU),
    "window-depthwise": Case(
        convolution("N, 9, 11, 12", "12, 3, 3, 1", f"{NHWC}, groups=12", BATCH), SlidingWindow(4, 4, 32), sizes=BATCHES
    ),
    "window-multiplier": Case(
        convolution("1, 7, 6, 4", "8, 3, 3, 1", f"{NHWC}, groups=4, stride=2"), SlidingWindow(2, 4, 32)
    ),
    "window-pool": Case(
        model("x: f32[2, 3, 11, 9]", "y = pool2d(x, kind=max, size=3, stride=2, pad=1)"), SlidingWindow(2, 4, 64)
    ),
    "direct": Case(
        convolution("N, 7, 5, 12", "22, 3, 3, 12", NHWC, BATCH), Direct(4, 4, 4, 2, 4, 1), MALI, sizes=BATCHES
    ),
    "direct-descriptor": Case(convolution("1, 6, 7, 5", "8, 3, 2, 3", "groups=2, dilation=2, descriptor=[5, 3, 2]")),
    "direct-wide": Case(convolution("1, 5, 9, 8", "21, 5, 3, 3"), Direct(3, 16, 4, 4, 1, 1), CPU),
    "direct-slices": Case(
        model("x: f32[1, 150]", "w = weight f32[150, 10] seeded; y = matmul(x, w)"), Direct(1, 4, 4, 1, 2, 16)
    ),
    "direct-activations": Case(SCORES, Direct(2, 4, 2, 4, 2, 2), sizes=LENGTHS),
    "direct-siblings": Case(SIBLINGS, Direct(2, 4, 4, 2, 2, 1), MALI),
    "direct-image": Case(
        convolution("1, 6, 5, 6", "10, 3, 3, 6", f"{NHWC}, export_to_cl_image=true, fast_relaxed_math=true"),
        profile=MALI,
    ),
    "direct-image-packed-at-load": Case(
        convolution("1, 6, 5, 8", "20, 3, 3, 4", f"{NHWC}, groups=2, export_to_cl_image=true"),
        settings={"pack_at_load": True},
    ),
    "direct-image-f16": Case(
        convolution("1, 6, 5, 8", "12, 3, 3, 8", f"{NHWC}, export_to_cl_image=true"),
        tolerance=1e-3,
        settings={"precision": DType.F16},
    ),
    "tiled": Case(
        convolution("N, 7, 6, 12", "22, 3, 3, 12", NHWC, BATCH), Tiled(4, 8, 8, 4, 2, 1, 2, 1), sizes=BATCHES
    ),
    "tiled-stem": Case(convolution("1, 3, 13, 11", "12, 3, 5, 5", "stride=2, pad=2"), Tiled(7, 4, 4, 2, 2, 16, 1, 1)),
    "tiled-splits": Case(
        convolution("1, 4, 5, 24", "14, 3, 3, 12", f"{NHWC}, groups=2"), Tiled(2, 4, 4, 4, 2, 2, 2, 3)
    ),
    "tiled-activations": Case(SCORES, Tiled(2, 4, 4, 3, 4, 1, 1, 1), sizes=LENGTHS),
    "tiled-bounded-depth": Case(
        model("a: f32[5, T], b: f32[T, 12]", "y = matmul(a, b)", dimensions=TOKENS),
        Tiled(2, 4, 4, 2, 2, 2, 2, 2),
        sizes=LENGTHS,
    ),
    "tiled-siblings": Case(SIBLINGS, Tiled(2, 4, 4, 2, 4, 2, 2, 2)),
    "tiled-integers": Case(model("a: i64[5, 9], b: i64[9, 8]", "y = matmul(a, b)"), Tiled(2, 4, 4, 2, 2, 2, 2, 1)),
    "winograd": Case(
        convolution("N, 7, 9, 18", "10, 3, 3, 18", NHWC, BATCH), Winograd(2, 4, 4, 4, 2, 2, 2, 4), sizes=BATCHES
    ),
    "winograd-packed-at-load": Case(
        convolution("1, 16, 7, 6", "8, 16, 3, 3", "pad=0"),
        Winograd(2, 4, 8, 4, 2, 1, 1, 2),
        settings={"pack_at_load": True},
    ),
    "chain-depthwise": Case(
        chain("N, 6, 9, 11", "12, 6, 1, 1", "pad=0", "depthwise_conv2d(c, d, pad=1)"),
        Pipeline((1, 8, 4, 5), 0, 32, (2,), (2,), (4,)),
        sizes=BATCHES,
    ),
    "chain-pool": Case(
        chain("N, 3, 12, 13", "8, 3, 3, 3", "pad=1", "pool2d(c, kind=max, size=3, stride=2, pad=1)"),
        Pipeline((1, 8, 3, 3), 0, 32, (2,), (1,), (8,)),
        sizes=BATCHES,
    ),
    "expansion-depthwise": Case(
        model(
            "x: f32[N, 6, 9, 11]",
            "a = weight f32[24, 6, 1, 1] seeded; d = weight f32[24, 1, 3, 3] seeded;"
            "b = weight f32[6, 24, 1, 1] seeded;"
            "y = conv2d(relu(depthwise_conv2d(relu(conv2d(x, a) + 0.5), d, pad=1)), b) + x",
            dimensions=BATCH,
        ),
        Pipeline((1, 6, 4, 5), 8, 32, (2, 2), (2, 1), (4, 8)),
        sizes=BATCHES,
    ),
    "expansion-matmuls": Case(
        model(
            "x: f32[2, T, 10]",
            "a = weight f32[10, 16] seeded; b = weight f32[16, 21] seeded; y = matmul(tanh(matmul(x, a) + 1), b) * 2",
            dimensions=TOKENS,
        ),
        Pipeline((1, 12, 21), 8, 8, (2, 4), (1, 1), (4, 8)),
        sizes=LENGTHS,
    ),
    "attention": Case(
        attention("T", "T", 8, 12, TOKENS), Pipeline((1, 8, 12), 8, 16, (2, 4), (1, 1), (8, 8)), sizes=LENGTHS
    ),
    # Without barrier.cl, PoCL 3.1 gives wrong scores here.
    "attention-branch-after-barrier": Case(
        model(
            "x: f32[131, T]",
            "v = transpose(x, order=[1, 0]); y = matmul(softmax(matmul(v, x) * 0.01), v)",
            dimensions=TOKENS,
        ),
        Pipeline((1, 131), 32, 128, (8, 16), (16, 1), (8, 32)),
        sizes=LENGTHS,
    ),
    "thin": Case(attention(1, "T", 8, 12, TOKENS), Thin((1, 1, 1, 12), 8, 16, 2), sizes=LENGTHS),
    "attention-odd": Case(attention(11, 35, 7, 21), Pipeline((1, 8, 21), 16, 32, (4, 4), (1, 1), (8, 8))),
    "attention-f16": Case(
        model("q: f16[9, 8], k: f16[8, 21], v: f16[21, 4]", "y = matmul(softmax(matmul(q, k)), v)"),
        Pipeline((4, 4), 8, 16, (2, 1), (1, 1), (8, 8)),
        tolerance=4e-3,
    ),
    "network": Case(NETWORK),
    "network-f16": Case(NETWORK, tolerance=2e-3, settings={"precision": DType.F16}),
}
