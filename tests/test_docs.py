"""The manual's examples run, as do those of release 1's, and it lists every option. Tutorials have their own tests."""

import itertools
import re
import runpy
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_models
import pytest
from c_tools import LIBRARIES, need, run
from command_line import sketchfuse, written
from kernels import check, model

from sketchfuse.compiler import cli, compile
from sketchfuse.compiler.frontends.sf import parse_sf
from sketchfuse.compiler.planning import KINDS
from sketchfuse.ir import DType, TensorType, ops
from sketchfuse.ir.builder import Builder
from sketchfuse.ir.errors import require
from sketchfuse.ir.graph import Value
from sketchfuse.ir.operator import AclClass, Composite

ROOT = Path(__file__).parents[1]
IMAGE = onnx_models.random(2, 5)


def examples(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    assert found
    return found


@pytest.fixture(autouse=True)
def folder(request, tmp_path, monkeypatch):
    root = request.getfixturevalue("manual") if "manual" in request.fixturenames else ROOT
    (tmp_path / "examples").symlink_to(root / "examples")
    monkeypatch.chdir(tmp_path)


def run_commands(text):
    for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in text.splitlines())):
        if program == "python":
            run(sys.executable, *arguments)
        else:
            assert program == "sketchfuse"
            sketchfuse(*arguments)


def small_network(path):
    text = "g (float[2, 5] x) => (float[2, 3] y) { product = MatMul(x, w) y = Relu(product) }"
    network = onnx_models.parse(text, w=onnx_models.random(5, 3))
    onnx.save(network, path)
    return onnx_models.expected(network, {"x": IMAGE})


def follow_the_readme(readme):
    """Gives the right outputs of its model, and the names that its Python leaves."""
    wanted, scope = small_network("resnet50.onnx"), {"image": IMAGE}
    np.save("x.npy", IMAGE)
    run_commands(examples(readme, "sh")[0].removeprefix("pip install .\n"))
    onnx_models.assert_same(dict(np.load("y.npz")), wanted)
    exec(*examples(readme, "python"), scope)
    return wanted, scope


def test_the_readme():
    wanted, scope = follow_the_readme(ROOT / "README.md")
    np.testing.assert_allclose(scope["y"], 1, atol=1e-5)

    need("cc")
    include, calls = examples(ROOT / "README.md", "c")[0].split("\n", 1)
    arrays = f"float image[] = {{{', '.join(map(str, IMAGE.flat))}}}, scores[6];"
    printing = 'for (int at = 0; at < 6; at++) printf("%g ", scores[at]);'
    written(Path("app.c"), f"#include <stdio.h>\n{include}\nint main(void) {{ {arrays} {calls} {printing} }}")
    run(*re.search(r"`(cc .*?)`", (ROOT / "README.md").read_text("utf-8"))[1].split())
    np.testing.assert_allclose(np.float32(run("./a.out").split()), wanted["y"].flat, atol=1e-4)


def test_release_ones_readme(release_one):
    wanted, scope = follow_the_readme(release_one / "README.md")
    onnx_models.assert_same(scope["outputs"], wanted)


def pages(in_both, added):
    cases = [*itertools.product(("today", "release 1"), in_both), *(("today", page) for page in added)]
    return pytest.mark.parametrize(("manual", "page"), cases, indirect=["manual"])


@pages(["cli", "research"], ["extending"])
def test_commands(manual, page):
    run_commands("\n".join(examples(manual / f"docs/{page}.md", "sh")))


@pages(["cli", "python", "operators", "onnx"], ["quantised", "jit", "extending", "pytorch", "state"])
def test_python(manual, page):
    if page == "pytorch":
        pytest.importorskip("torch", reason="no PyTorch; install it with `pip install '.[torch]'`")
    exec("\n".join(examples(manual / f"docs/{page}.md", "python")), {})


def test_release_ones_other_examples(release_one):
    """Today's have tests of their own."""
    for text in examples(release_one / "docs/language.md", "sf"):
        assert parse_sf(text).outputs
    for name in ("alexnet", "resnet50", "yolov2"):
        assert sketchfuse("explain", release_one / f"examples/{name}.sf", "--json").json["sketches"]
    runpy.run_path(str(release_one / "examples/sketch_api.py"))


def test_tuning(manual):
    """With a small model and few trials, and this machine as the other one."""
    small_network("net.onnx")
    here, elsewhere = examples(manual / "docs/tuning.md", "sh")
    run_commands(here.replace("examples/demo.sf", "net.onnx").replace("--budget 120", "--trials 0"))
    run_commands(elsewhere.replace("--arch aarch64", "--trials 1").replace("results.json", "trials/results.json"))
    assert "measured" in Path("net.tuning").read_text()


def test_the_runtime(manual, opencl):
    for name, body, inputs, outputs in (
        ("net", "y = x * 2", "x", "y"),
        ("backbone", "features = x + 1", "x", "features"),
        ("head", "scores = features * 3", "features", "scores"),
    ):
        source = written(Path(f"{name}.sf"), model(f"{inputs}: f32[2, 5]", body, outputs))
        compile(source, name, target="cpu" if name == "net" else "opencl")
    scope = {"image": IMAGE, "next_image": -IMAGE}
    exec("\n".join(examples(manual / "docs/runtime.md", "python")), scope)
    np.testing.assert_allclose(scope["scores"], (IMAGE + 1) * 3)
    np.testing.assert_allclose(scope["features"]["features"].numpy(), 1 - IMAGE)
    np.testing.assert_allclose(scope["model"].run({"x": IMAGE})["y"], scope["outputs"]["y"])


def test_c(manual):
    need("cc")
    simple, varying = examples(manual / "docs/packages.md", "c")
    include, simple = simple.replace("/opt/app", "package").split("\n", 1)
    around = """
        static float x[5 * 33], y[5 * 33];
        const void *inputs[] = {x, x, x};
        void *outputs[] = {y};
        model_instance *instance;
        sketchfuse_error error;
        if (model_create(&(sketchfuse_options){.weights_path = "package/model.weights"}, &instance, &error)) return 1;
        x[164] = 2;
        BODY
        printf("%d %d %g", (int)hidden_shape[0], (int)hidden_shape[1], y[164]);
    """
    three = model("a: f32[5, N], b: f32[5, N], c: f32[5, N]", "y = a * b + c", dimensions="dim N = 1..40")
    for text, body, printed in (
        (model("x: f32[4]", "y = x + 7"), simple + 'printf("%g", scores[3]);', "7"),
        (three, around.replace("BODY", varying), "5 33 6"),
    ):
        compile(written(Path("m.sf"), text), "package")
        written(Path("main.c"), f"#include <stdio.h>\n{include}\nint main(void) {{{body}}}")
        run("cc", "main.c", "-Ipackage", "package/libmodel.a", *LIBRARIES)
        assert run("./a.out") == printed


def test_the_architecture_page_shows_real_dumps():
    run_commands(*examples(ROOT / "docs/architecture.md", "sh"))
    files = [*Path("dumps").iterdir(), Path("head.toml"), Path("head/manifest.json")]
    dumps = [" ".join(path.read_text("utf-8").split()) for path in files]
    for shown in examples(ROOT / "docs/architecture.md", "text"):
        assert any(" ".join(shown.split()) in dump for dump in dumps), shown


def test_a_new_operator(manual):
    needs = (dataclass, Composite, AclClass, Builder, Value, require, ops.Sub, ops.Clamp)
    scope = {each.__name__: each for each in needs} | {"__name__": __name__}
    exec(*examples(manual / "docs/architecture.md", "python"), scope)
    builder = Builder()
    graph = builder.finish({"y": builder.add(scope["Softshrink"](), builder.input("x", TensorType(DType.F32, (19,))))})
    check(graph, reference=parse_sf(model("x: f32[19]", "y = sign(x) * relu(abs(x) - 0.5)")))


def test_links_lead_to_files_and_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
            linked = page.parent / (file or page.name)
            assert linked.exists(), (page.name, file)
            assert not anchor or anchor in anchors(linked), (page.name, file, anchor)


def test_every_command_option_and_kind_is_described():
    text = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("cli.md", "research.md"))
    commands = cli.sketchfuse.commands
    flags = {each.opts[0] for command in commands.values() for each in command.params if each.opts[0].startswith("-")}
    assert [name for name in (*commands, *KINDS) if f"`{name}" not in text] == []
    assert [flag for flag in flags if flag not in text] == []
