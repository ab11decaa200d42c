"""Small models for each way in which a kernel uses NVIDIA's instructions, on sizes that no tile divides."""

from dataclasses import replace

from kernels import model
from opencl_cases import BATCH, BATCHES, LENGTHS, NETWORK, NHWC, SIBLINGS, TOKENS, Case, attention, convolution
from opencl_cases import CASES as PLAIN

from sketchfuse.codegen.opencl import Fragments, Mma, MmaPipeline, Rows
from sketchfuse.codegen.target.device import HOPPER
from sketchfuse.ir import DType

TWINS = replace(HOPPER, twins=True, stretch_items=0, local_memory_bytes=32 << 10, compute_units=4)
STRETCHING = replace(TWINS, stretch_items=64)


def f16(text, schedule=None, sizes=({},), profile=TWINS, tolerance=2e-3, **settings):
    return Case(text, schedule, profile, sizes, tolerance, {"precision": DType.F16, **settings})


def tf32(text, schedule=None, sizes=({},), profile=TWINS):
    return Case(text, schedule, replace(profile, allows_tf32=True), sizes, 2e-3)


def halves(text):
    """A model whose inputs are halves, which go to local memory as they are."""
    return text.replace("f32", "f16")


IMAGE = convolution("N, 5, 4, 16", "40, 3, 3, 16", NHWC, BATCH)
LAYER = model("x: f32[70, 72], r: f32[70, 64]", "w = weight f32[72, 64] seeded; y = sigmoid(matmul(x, w)) + r")
ACTIVATIONS = model("a: f32[2, 19, T], b: f32[2, T, 24]", "y = matmul(a, b)", dimensions=TOKENS)
HEADS = model(
    "q: f32[2, 21, 16], k: f32[2, 40, 16], v: f32[2, 40, 24]",
    "y = matmul(softmax(matmul(q, transpose(k, order=[0, 2, 1])) * 0.3), v)",
)
EXPANSION = model(
    "x: f32[2, 3, 7, 24]",
    "a = weight f32[24, 40] seeded; b = weight f32[40, 24] seeded;y = matmul(erf(matmul(layer_norm(x), a) + 1), b) + x",
)
ENCODER = model(
    "at: i64[T]",
    "table = weight f32[5, 16] seeded; a = weight f32[16, 32] seeded; b = weight f32[32, 16] seeded;"
    "x = layer_norm(gather(table, at, axis=0)); y = layer_norm(matmul(relu(matmul(x, a)), b) + x)",
    dimensions=TOKENS,
)
BRANCHES = model(
    "x: f32[1, 4, 9, 9], z: f32[1, 3, 9, 9]",
    "d = weight f32[7, 1, 7, 7] seeded; a = pool2d(x, kind=max, size=3, stride=1, pad=1);"
    "y = depthwise_conv2d(concat(a, exp(z), axis=1), d, pad=3)",
)
APART = {"disable": frozenset({"concat-reads"})}
"""Keeps the branches as kernels of their own."""

CASES = {
    "mma-copied": f16(halves(IMAGE), Mma(32, 16, 2, 1, 2, 1, 3), BATCHES),
    "mma-converted": f16(IMAGE, Mma(16, 48, 1, 2, 1, 1, 2), BATCHES),
    "mma-tf32": tf32(IMAGE, Mma(16, 32, 2, 1, 1, 2, 3, splits=2), BATCHES),
    "mma-wide-results": f16(halves(LAYER), Mma(16, 64, 4, 2, 1, 1, 2)),
    "mma-stem": f16(convolution("1, 3, 9, 7", "13, 3, 3, 3", "stride=2, pad=1"), Mma(16, 16, 1, 2, 1, 1, 2)),
    "mma-groups": tf32(convolution("1, 4, 5, 24", "14, 1, 1, 12", "layout=NHWC, groups=2"), Mma(16, 16, 2, 1, 1, 1, 1)),
    "mma-siblings": f16(SIBLINGS, Mma(16, 16, 1, 1, 2, 1, 2)),
    "mma-siblings-sliced": f16(SIBLINGS, Mma(16, 16, 1, 1, 1, 2, 2)),
    "mma-transposed": f16(halves(ACTIVATIONS), Mma(16, 32, 1, 2, 1, 1, 2), LENGTHS),
    "mma-transposed-tf32": tf32(ACTIVATIONS, Mma(32, 16, 2, 1, 1, 1, 2), LENGTHS),
    "mma-bf16": Case(
        model("x: f32[19, 24]", "w = weight bf16[24, 32] seeded; y = cast(matmul(cast(x, to=bf16), w), to=f32)"),
        Mma(32, 32, 2, 1, 1, 1, 2),
        TWINS,
        tolerance=1e-2,
    ),
    "mma-huge-weights": f16(
        model("x: f32[9, 24]", "w = weight f32[24, 16] seeded; y = matmul(x, w * 1e7)"), Mma(16, 16, 1, 1, 1, 1, 2)
    ),
    "wgmma": f16(halves(LAYER), Mma(16, 32, 4, 4, 1, 1, 2, wgmma=True)),
    "wgmma-tf32": tf32(LAYER, Mma(32, 16, 2, 4, 1, 1, 3, wgmma=True)),
    "fragments-attention": f16(halves(HEADS), Fragments((1, 21, 24), 16, 2, 2), tolerance=4e-3),
    "fragments-attention-tf32": tf32(HEADS, Fragments((1, 21, 24), 16, 1, 3)),
    "fragments-masked": f16(attention("T", "T", 7, 21, TOKENS), Fragments((1, 16, 21), 32, 1, 2), LENGTHS),
    "fragments-expansion": f16(EXPANSION, Fragments((1, 2, 7, 24), 16, 1, 2)),
    "fragments-expansion-tf32": tf32(EXPANSION, Fragments((2, 3, 7, 24), 32, 2, 2)),
    "fragments-expansion-tf32-buffers": tf32(EXPANSION, Fragments((1, 2, 7, 24), 16, 1, 3)),
    "pipeline-depthwise": f16(
        PLAIN["expansion-depthwise"].text, MmaPipeline((1, 6, 4, 5), 16, 64, (1, 1), (1, 1), (8, 8)), BATCHES[1:]
    ),
    "pipeline-pool": tf32(PLAIN["chain-pool"].text, MmaPipeline((1, 8, 3, 3), 0, 32, (1,), (1,), (16,)), BATCHES[:1]),
    "stretch-overlapping": f16(BRANCHES, profile=STRETCHING, **APART),
    "shuffles": f16(halves(model("x: f32[5, 600]", "y = softmax(x)")), Rows(8, 64, 2)),
    "shuffles-across": Case(model("x: f32[3, 37, 12]", "y = x - mean(x, axes=[1])"), Rows(4, 16, 4), TWINS),
    "stretch": f16(NETWORK, profile=STRETCHING),
    "stretch-bounded": Case(
        ENCODER, None, STRETCHING, LENGTHS, settings={"pack_at_load": True, "disable": frozenset(["depth-first"])}
    ),
}
