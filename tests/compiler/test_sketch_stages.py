"""The Sketch API builds a kernel of several stages an operator at a time."""

import numpy as np
import pytest

from sketchfuse.compiler import Context, FusionError
from sketchfuse.ir import ops


def test_results_that_wait_for_a_later_operator_need_not_be_stored():
    context = Context()
    shapes = {"q": (37, 12), "k": (12, 50), "v": (50, 9), "z": (37, 4), "w": (4, 9)}
    q, k, v, z, w = (context.tensor(name, "f32", shape) for name, shape in shapes.items())
    sketch = context.sketch()
    side = sketch.add(ops.MatMul(), z, w)
    scores = sketch.add(ops.MatMul(), q, k)
    mixed = sketch.add(ops.MatMul(), sketch.add(ops.Softmax(), scores), v)
    sketch.output("y", sketch.add(ops.Add(), mixed, side))
    generator = np.random.default_rng(0)
    given = {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights = np.exp(given["q"].astype(np.float64) @ given["k"])
    expected = weights / weights.sum(1, keepdims=True) @ given["v"] + given["z"] @ given["w"]
    with sketch.configure() as workload:
        np.testing.assert_allclose(workload.run(given)["y"], expected, atol=1e-5)
        assert workload.tile_program().count("\n# ") == 0


def test_a_new_branch_is_refused_only_when_it_is_stored_apart():
    context = Context()
    x, w, z = (context.tensor(name, "f32", shape) for name, shape in (("x", (6, 5)), ("w", (5, 7)), ("z", (7, 3))))
    sketch = context.sketch()
    product = sketch.add(ops.MatMul(), x, w)
    sketch.output("h", product)
    totals = sketch.add(ops.Reduce("sum", (1,)), z)
    with pytest.raises(FusionError, match="one-domain"):
        sketch.output("totals", totals)
    sketch.output("y", sketch.add(ops.Mul(), product, sketch.add(ops.Reshape((7,)), totals)))


def test_an_operator_of_several_kernels_may_have_a_prologue(opencl):
    context = Context(target="opencl")
    x, w = context.tensor("x", "f32", (1, 8, 9, 9)), context.tensor("w", "f32", (8, 6, 7, 7))
    sketch = context.sketch()
    sketch.output("y", sketch.add(ops.ConvTranspose(), sketch.add(ops.Relu(), x), w))
    generator = np.random.default_rng(0)
    given = {"x": generator.standard_normal(x.shape, np.float32), "w": generator.standard_normal(w.shape, np.float32)}
    expected = np.zeros((1, 6, 15, 15))
    for row, column in np.ndindex(7, 7):
        products = np.einsum("nchw,co->nohw", np.maximum(given["x"], 0), given["w"][:, :, row, column])
        expected[:, :, row : row + 9, column : column + 9] += products
    with sketch.configure() as workload:
        np.testing.assert_allclose(workload.run(given)["y"], expected, atol=1e-4)
