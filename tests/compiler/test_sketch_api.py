"""Contexts, sketches, workloads and blobs."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from operator_cases import assert_agrees, floats, onnx_runtime

from sketchfuse.compiler import Context, FusionError
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.ir import UserError, ops
from sketchfuse.ir.operator import Composite
from sketchfuse.runtime import PackageError, blob_id, load

RANDOM = np.random.default_rng(0)
IMAGE, FILTERS = floats(RANDOM, 1, 9, 11, 16), floats(RANDOM, 16, 3, 3, 16) / 12
CONVOLVED = np.moveaxis(onnx_runtime("Conv", *(np.moveaxis(a, 3, 1) for a in (IMAGE, FILTERS)), pads=[1] * 4), 1, 3)
EXPECTED = CONVOLVED / (1 + np.exp(-CONVOLVED)) + IMAGE


def swish(context, filters=FILTERS, **settings):
    x = context.tensor("x", "f32", IMAGE.shape)
    w = context.tensor("w", np.float32, FILTERS.shape) if filters is None else context.constant("w", filters)
    sketch = context.sketch()
    c = sketch.add(ops.Conv2d(pad=1, layout="NHWC", **settings), x, w)
    sketch.output("middle", c)
    sketch.output("y", c * sketch.add(ops.Sigmoid(), c) + x)
    return sketch


def kernels(workload, folder):
    workload.save(folder)
    return json.loads((folder / "manifest.json").read_text())["variants"][0]["kernels"]


@pytest.fixture(scope="module")
def workload(target):
    with swish(Context(target)).configure() as configured:
        yield configured


class Foreign:
    """Speaks only DLPack."""

    def __dlpack__(self, **options):
        return IMAGE.__dlpack__(**options)

    def __dlpack_device__(self):
        return IMAGE.__dlpack_device__()


def test_a_sketch_is_one_kernel_with_outputs_from_the_middle_too(workload, tmp_path):
    assert len(kernels(workload, tmp_path)) == 1
    for run, x in ((workload.run, IMAGE), (workload.run, Foreign()), (load(tmp_path).run, IMAGE)):
        outputs = run({"x": x})
        assert list(outputs) == ["middle", "y"]
        assert_agrees(outputs["middle"], CONVOLVED)
        assert_agrees(outputs["y"], EXPECTED)


def test_weights_may_change_from_run_to_run(target):
    workload = swish(Context(target), filters=None).configure()
    assert_agrees(workload.run({"x": IMAGE, "w": FILTERS})["y"], EXPECTED)
    assert_agrees(workload.run({"x": IMAGE, "w": -FILTERS})["middle"], -CONVOLVED)


def test_packed_weights_are_auxiliary_tensors():
    workload = swish(Context(pack_at_load=True)).configure()
    (packed,) = workload.auxiliary_tensors()
    assert (packed.stage, packed.bytes >= FILTERS.nbytes) == ("prepare", True)
    assert_agrees(workload.run({"x": IMAGE})["y"], EXPECTED)


def test_a_workload_shows_itself(workload, target):
    assert "sigmoid" in workload.tensor_expression()
    assert "prim_func" in workload.schedule()
    assert ("__kernel" if target == "opencl" else ".text") in workload.source()


def test_a_blob_runs_without_the_compiler(workload, tmp_path):
    (tmp_path / "blob").write_bytes(workload.cache_blob())
    np.save(tmp_path / "x.npy", IMAGE)
    script = """if True:
        import sys, numpy
        sys.modules.update(dict.fromkeys(["tvm", "ziglang", "sketchfuse.compiler", "sketchfuse.codegen"]))
        from sketchfuse.runtime import load
        numpy.save("y.npy", load(open("blob", "rb").read()).run({"x": numpy.load("x.npy")})["y"])"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_agrees(np.load(tmp_path / "y.npy"), EXPECTED)


def test_stale_and_damaged_blobs_are_refused(workload, target):
    blob, sketch = workload.cache_blob(), swish(Context(target))
    assert blob_id(blob) == workload.id == sketch.id
    assert_agrees(sketch.configure(blob).run({"x": IMAGE})["y"], EXPECTED)
    with pytest.raises(PackageError, match="stale"):
        swish(Context(target), -FILTERS).configure(blob)
    with pytest.raises(PackageError, match="truncated"):
        sketch.configure(blob[:-1])
    with pytest.raises(PackageError, match="damaged"):
        sketch.configure(blob[:999] + bytes([blob[999] ^ 1]) + blob[1000:])


def test_the_id_covers_the_sketch_target_and_options():
    contexts = [Context(arch="x86-64-v3"), Context(arch="aarch64"), Context(arch="aarch64", fast_math=True)]
    sketches = [*map(swish, contexts), swish(contexts[0], None), swish(contexts[0], fast_relaxed_math=True)]
    assert len({sketch.id for sketch in sketches}) == 5


def test_another_process_finds_the_workload_in_the_cache():
    script = """if True:
        import sys, numpy
        from sketchfuse.compiler import Context
        context = Context()
        sketch = context.sketch()
        sketch.output("y", 1 - context.tensor("x", "i32", [2]) * 3)
        print(sketch.configure().run({"x": numpy.int32([1, 2])})["y"], "tvm" in sys.modules)"""
    for _ in range(2):
        printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert printed == "[-2 -5] False\n"


def applied(operator):
    context = Context()
    sketch = context.sketch()
    sketch.output("y", sketch.add(operator, context.tensor("x", "f32", [20])))
    return sketch


def test_a_composite_that_changes_is_built_again():
    """As in a notebook: the class has no source file, and reads the notebook's variables."""
    cell = """
@dataclass(frozen=True)
class Mine(Composite):
    def decompose(self, builder, x):
        return builder.add(ops.%s(), x, builder.constant(table))
"""
    x = floats(RANDOM, 20)
    notebook = {"__name__": __name__, "dataclass": dataclass, "Composite": Composite, "ops": ops}
    for name, function, number in (("Add", np.add, 2), ("Mul", np.multiply, 2), (None, np.multiply, 3)):
        notebook["table"] = np.full(20, number, np.float32)
        exec(cell % name if name else "", notebook)
        sketch = applied(notebook["Mine"]())
        workload = sketch.configure()
        assert workload.id == sketch.id
        assert_agrees(workload.run({"x": x})["y"], function(x, np.float32(number)))


def test_a_workload_keeps_the_meaning_that_it_was_configured_with(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class Mine(Composite):
        def decompose(self, builder, x):
            return builder.add(ops.Neg(), x)

    _, from_cache = applied(Mine()).configure(), applied(Mine()).configure()
    monkeypatch.setattr(Mine, "decompose", lambda self, builder, x: builder.add(ops.Abs(), x))
    monkeypatch.setattr("sketchfuse.compiler.driver.cache.cache_folder", lambda part: None)
    from_cache.save(tmp_path / "package")
    x = floats(RANDOM, 20)
    assert_agrees(load(tmp_path / "package").run({"x": x})["y"], -x)


def test_a_component_that_changes_is_built_again():
    context = Context()
    for function in (np.square, np.exp2):
        sketch = context.sketch()
        mine = type("Mine", (ops.Neg,), {"function": function, "__module__": __name__})

        @dataclass(frozen=True)
        class Folded(Composite):
            def decompose(self, builder, x, mine=mine):
                return builder.add(ops.Add(), x, builder.add(mine(), builder.constant(np.float32([3]))))

        sketch.output("y", sketch.add(Folded(), context.tensor("x", "f32", [1])))
        assert sketch.configure().run({"x": np.float32([1])})["y"] == 1 + function(3)


@pytest.mark.parametrize(
    "text",
    ["x == 0", "0.5 != x", "np.float32(0) == x", "x == np.zeros(2)", "x == True", "(x == y) * x"],
)
def test_python_cannot_look_at_elements(text):
    context = Context()
    with pytest.raises(UserError, match=r"ops\.(Equal|Where)"):
        eval(text, {"np": np, "x": context.tensor("x", "f32", [2]), "y": context.tensor("y", "f32", [2])})


def test_tensors_compare_as_objects_but_never_into_a_sketch():
    context = Context()
    x, y = context.tensor("x", "f32", [2]), context.tensor("y", "f32", [2])
    assert {x: 1, y: 2}[y] == [None, "x", x, y].index(x) == 2
    assert (bool(x == x), bool(x != x), bool(x == y), bool(x != y)) == (True, False, False, True)
    assert (x or y) is x  # Programs test an optional operand like this.
    for condition in (x == y, x != y):
        with pytest.raises(FusionError, match=r"ops\.Equal"):
            context.sketch().add(ops.Where(), condition, x, y)


def test_checks_and_refusals_change_nothing():
    context = Context()
    sketch = swish(context)
    before, x = str(sketch), context.tensor("other", "f32", (3, 5))
    assert sketch.check(ops.Tanh(), x * 2)
    with pytest.raises(FusionError, match="would be stored"):
        sketch.output("z", x * 2)
    assert str(sketch) == before
    assert len(parse_sf(before, weights={"w": FILTERS}).nodes) == 4


def test_arithmetic_on_user_tensors_joins_the_sketch_that_reads_it(tmp_path):
    context = Context()
    x, w = context.tensor("x", "f32", (5, 7)), floats(RANDOM, 7, 3)
    sketch = context.sketch()
    centred = sketch.add(ops.Abs(), (np.float32(2) * x - 1) / 4)
    sketch.output("y", -(centred**2 @ context.constant("w", w)))
    data, workload = floats(RANDOM, 5, 7), sketch.configure()
    assert_agrees(workload.run({"x": data})["y"], -(((2 * data - 1) / 4) ** 2) @ w)
    assert len(kernels(workload, tmp_path)) == 1


def test_an_output_may_name_its_destination():
    context = Context(rules="acl")
    x, y = (context.tensor(name, "i8", (3,)) for name in "xy")
    sketch = context.sketch()
    doubled = sketch.add(ops.Add(), x, x)
    assert "cannot store" in sketch.check(ops.Output(), doubled, context.tensor("z", "i8", (4,))).reason
    sketch.add(ops.Output(), doubled, y)
    assert sketch.configure().run({"x": np.int8([1, 2, 3])})["y"].tolist() == [2, 4, 6]


def test_is_supported_judges_an_operator_alone():
    context = Context(rules="acl")
    x, w = context.tensor("x", "f32", IMAGE.shape), context.tensor("w", "f32", FILTERS.shape)
    virtual = context.sketch().add(ops.Softmax(), x)
    assert context.is_supported(ops.Conv2d(layout="NHWC", pad=[1, 1]), virtual, w)
    assert context.is_supported(ops.Conv2d(), x, w).rule == "invalid"
    assert context.is_supported(ops.Conv2d(layout="NHWC", export_to_cl_image=True), x, w).rule == "unsupported"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda c, s, x: s.configure(), "stores nothing"),
        (lambda c, s, x: s.add(ops.Relu, x), "such as ops.Relu"),
        (lambda c, s, x: s.add(ops.Add(), x, np.ones(2)), "context.constant"),
        (lambda c, s, x: s.add(ops.Softmax(axis="last"), x), "axis takes a whole number"),
        (lambda c, s, x: s.add(ops.Relu(), c.sketch().add(ops.Relu(), x)), "another sketch"),
        (lambda c, s, x: s.add(ops.Add(), x, c.tensor("x", "f32", (2,))), "two tensors called 'x'"),
        (lambda c, s, x: [s.output("y", x) for _ in range(2)], "already has an output"),
        (lambda c, s, x: c.tensor("t", "real", (2,)), "not an element type"),
        (lambda c, s, x: c.tensor("t", "f32", (2, -1)), "negative"),
        (lambda c, s, x: Context(rules="arm"), "'ours' or 'acl'"),
        (lambda c, s, x: Context(fusion="none"), "no option 'fusion'"),
    ],
)
def test_mistakes_are_explained(mistake, words):
    context = Context()
    with pytest.raises(UserError, match=words):
        mistake(context, context.sketch(), context.tensor("x", "f32", (2,)))


def code(workload):
    """The generated source, without the digests in its functions' names."""
    return re.sub(r"_[0-9a-f]{12}\b", "", workload.source())


@pytest.mark.parametrize(
    "settings",
    [{"fast_relaxed_math": True}, {"export_to_cl_image": True}, {"descriptor": (5, 3, 8)}],
    ids=str,
)
def test_a_convolution_setting_changes_the_kernel_or_is_refused(workload, target, settings):
    if target == "cpu" and "export_to_cl_image" in settings:
        with pytest.raises(FusionError, match="export_to_cl_image"):
            swish(Context(target), **settings)
        return
    changed = swish(Context(target), **settings).configure()
    assert code(changed) != code(workload)
    assert_agrees(changed.run({"x": IMAGE})["y"], EXPECTED)


@pytest.mark.parametrize("other", [(3, 4, 4), (2, 8, 4), (2, 4, 2)])
def test_each_number_of_the_descriptor_counts(target, other):
    first, second = (swish(Context(target), descriptor=descriptor).configure() for descriptor in ((2, 4, 4), other))
    assert code(first) != code(second)
    assert_agrees(second.run({"x": IMAGE})["y"], EXPECTED)
