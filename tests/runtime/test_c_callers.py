"""Packages as C and C++ programs use them: linked either way, sanitized, and on other processors."""

import platform
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import toy_programs as toy
from c_tools import LIBRARIES, need, qemu_aarch64, run
from command_line import written
from kernels import model
from onnx_models import parse

from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import Program
from sketchfuse.compiler import compile
from sketchfuse.ir import index
from sketchfuse.runtime.opencl import C_SOURCES

CALLERS = Path(__file__).parent / "callers"
WEIGHTS = "-DWEIGHTS=" + ",".join(f"{weight!r}f" for weight in toy.weights().tolist())
STRICT = ("-Wall", "-Wextra", "-Werror")
ROWS = index.symbol("rows", 1, 40)


def test_the_runtime_compiles_without_warnings():
    run("gcc", "-std=gnu11", *STRICT, "-fsyntax-only", *C_SOURCES.glob("*.c"))


@pytest.mark.parametrize("sanitizer", [None, "address,undefined", "thread"])
def test_the_c_api(tmp_path, sanitizer):
    flags = ("-g", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all") if sanitizer else ()
    cc = " ".join(("gcc", *flags)) if sanitizer else None
    write_package(toy.cpu_program(ROWS, cc=("gcc", *flags)), tmp_path, cc=cc)
    run("gcc", *STRICT, *flags, WEIGHTS, "-I.", CALLERS / "cpu.c", "libmodel.a", *LIBRARIES, cwd=tmp_path)
    if sanitizer:
        checks = {"address,undefined": ("__asan_report", "__ubsan_handle"), "thread": ("__tsan_atomic",)}[sanitizer]
        assert all(check.encode() in (tmp_path / "libmodel.a").read_bytes() for check in checks)
    # Sanitizers can fail to start among the randomised addresses of recent kernels.
    assert run("setarch", platform.machine(), "-R", "./a.out", cwd=tmp_path) == ""


def test_a_host_program_under_the_sanitizers(tmp_path):
    """The first loop never ends if `floor` is negative, and the second passes its bound if `x` is large."""
    need("gcc")
    text = """g (float[N] x, float floor) => (places, halves) {
        stays = Less(floor, zero)
        same = Loop (, stays, x) <body = a (int64 i, bool go, float[?] h) => (go, n) { n = Abs(h) }>
        places = NonZero(same)
        last, halves = Loop (, , same) <body = b (int64 i, bool go, float[?] h) => (more, n, n) {
            n = Mul(h, half)  top = ReduceMax <keepdims = 0> (n)  more = Greater(top, floor) }> }"""
    onnx.save(parse(text, zero=np.float32(0), half=np.float32(0.5)), tmp_path / "m.onnx")
    flags = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    cc = " ".join(("gcc", *STRICT[:1], *flags))
    package = compile(tmp_path / "m.onnx", tmp_path / "package", dims={"N": "1..40"}, data_bound=8, cc=cc)
    run("gcc", *STRICT, *flags, "-I.", CALLERS / "hosted.c", "libmodel.a", *LIBRARIES, cwd=package)
    assert run("setarch", platform.machine(), "-R", "./a.out", cwd=package) == ""


def test_a_state_under_the_sanitizers(tmp_path, target):
    need("gcc")
    text = """model m(log: f32[2, past], x: f32[2, 1], total: f32[2, 1]) -> (longer, row, sum) {
        longer = concat(log, x, axis=1); sum = total + x; row = reduce(longer, kind=max, axes=[0])
        row = reshape(row, shape=[-1]) }"""
    flags = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    options = {"state": ["longer=log", "sum=total"], "dims": {"past": "0..5"}, "cc": " ".join(("gcc", *flags))}
    package = compile(written(tmp_path / "m.sf", text), tmp_path / "package", target=target, runner=True, **options)
    quiet = {"ASAN_OPTIONS": f"detect_leaks={int(target == 'cpu')}:use_sigaltstack=0"}
    for caller in (CALLERS / "state.c", "example.c"):
        run("gcc", *STRICT, *flags, "-I.", caller, "libmodel.a", *LIBRARIES, cwd=package)
        run("setarch", platform.machine(), "-R", "./a.out", cwd=package, **quiet)
    command = ("setarch", platform.machine(), "-R", "./model-runner", "--profile")
    assert "median of 25 runs" in run(*command, cwd=package, ASAN_OPTIONS="detect_leaks=0:use_sigaltstack=0")


@pytest.mark.parametrize("arch", ["native", "aarch64"])
def test_results_do_not_depend_on_any_threads_floating_point_mode(tmp_path, arch):
    cc, emulator = ("gcc", ()) if arch == "native" else ("aarch64-linux-gnu-gcc", qemu_aarch64())
    source = written(tmp_path / "m.sf", model("x: f32[200000]", "y = x * x"))
    package = compile(source, tmp_path / "package", arch=arch)
    run(cc, *STRICT, "-I.", CALLERS / "float_mode.c", "libmodel.a", *LIBRARIES, cwd=package)
    run(*emulator, "./a.out", cwd=package)


def test_cgroup_quotas_bound_the_thread_count(tmp_path):
    files = {
        "v2/cpu.max": "max 100000",
        "v2/outer/cpu.max": "250000 100000",
        "v2/outer/inner/cpu.max": "800000 100000",
        "v1/cpu.cfs_quota_us": "50000",
        "v1/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (tmp_path / "quota.c").write_text("""
        #include "system.c"
        const Tables tables;
        int main(int count, char **arguments) { printf("%d", limit_by_quota(16, arguments[1], arguments[2])); }
    """)
    run("gcc", f"-I{C_SOURCES}", "quota.c", cwd=tmp_path)
    places = [("v2", "/"), ("v2", "/outer/inner"), ("v1", "/hidden/by/a/container")]
    assert [run(tmp_path / "a.out", tmp_path / mount, group) for mount, group in places] == ["16", "3", "1"]


@pytest.mark.usefixtures("opencl")
def test_a_caller_brings_its_own_opencl_objects(tmp_path):
    need("gcc")
    flags = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    write_package(toy.opencl_program(ROWS, images=True), tmp_path, cc=" ".join(("gcc", *flags)))
    sources = (CALLERS / "opencl.c", "libmodel.a", "-l:libOpenCL.so.1")
    run("gcc", *STRICT, *flags, WEIGHTS, "-I.", *sources, *LIBRARIES, cwd=tmp_path)
    # The driver's own compiler leaks; the caller counts references to its context instead.
    run("setarch", platform.machine(), "-R", "./a.out", cwd=tmp_path, ASAN_OPTIONS="detect_leaks=0:use_sigaltstack=0")


@pytest.mark.usefixtures("opencl")
@pytest.mark.parametrize(("dtype", "element"), [("f32", "float"), ("i64", "int64_t")])
def test_a_callers_opencl_buffers_need_only_their_elements_alignment(tmp_path, dtype, element):
    source = written(tmp_path / "m.sf", model(f"x: {dtype}[256]", "y = x + x"))
    package = compile(source, tmp_path / "package", target="opencl")
    sources = (CALLERS / "unaligned.c", "libmodel.a", "-l:libOpenCL.so.1")
    run("gcc", *STRICT, f"-DELEMENT={element}", "-I.", *sources, *LIBRARIES, cwd=package)
    run("./a.out", cwd=package)


@pytest.mark.usefixtures("opencl")
def test_no_opencl_package_hangs_in_a_child_of_fork(tmp_path):
    for name in ("first", "second"):
        write_package(replace(toy.opencl_program(3), name=name), tmp_path / name, embed_weights=True)
    sources = (CALLERS / "forking.c", "first/libfirst.a", "second/libsecond.a")
    run("gcc", *STRICT, WEIGHTS, "-Ifirst", "-Isecond", *sources, *LIBRARIES, cwd=tmp_path)
    run("./a.out", cwd=tmp_path)


def test_two_packages_in_one_cpp_program_through_cmake(tmp_path):
    need("cmake", "g++")
    write_package(toy.cpu_program(3, name="first"), tmp_path / "first")
    write_package(toy.cpu_program(5, name="second"), tmp_path / "second", embed_weights=True)
    assert not (tmp_path / "second" / "second.weights").exists()
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.13)
        project(two CXX)
        find_package(first CONFIG REQUIRED PATHS first)
        find_package(second CONFIG REQUIRED PATHS second)
        add_compile_options({" ".join(STRICT)} -pedantic {WEIGHTS})
        foreach(kind static shared)
          add_executable(${{kind}} "{CALLERS / "two.cpp"}")
          target_link_libraries(${{kind}} first::${{kind}} second::${{kind}})
          add_custom_command(TARGET ${{kind}} POST_BUILD COMMAND ${{kind}} ${{first_WEIGHTS}})
        endforeach()
    """)
    run("cmake", "-B", "build", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)


def test_every_symbol_carries_the_name(tmp_path):
    variant = toy.cpu_variant(3, name="net")
    stray = toy.c_object("__attribute__((weak)) float __extendhfsf2(short half) { return half; }")
    write_package(Program("net", {}, (replace(variant, objects=(*variant.objects, stray)),)), tmp_path)
    for library, flag in (("libnet.a", "-g"), ("libnet.so", "-D")):
        symbols = run("nm", flag, "--defined-only", "--format=just-symbols", tmp_path / library).split()
        assert "net_run" in symbols
        assert [symbol for symbol in symbols if not symbol.startswith("net_")] == []


def test_the_runner(tmp_path):
    write_package(toy.cpu_program(ROWS), tmp_path / "package", runner=True)
    runner, arguments = tmp_path / "package" / "model-runner", toy.runner_arguments(tmp_path, 11)
    output = run(runner, *arguments, "--threads", "2", "--runs", "3", "--profile")
    assert all(text in output for text in ("2 thread", "y: relative error 0, ok", "median of 3 runs", "gather"))
    np.save(tmp_path / "y", np.load(tmp_path / "y.npy") * np.float32(1.01))
    assert "relative error 0.0099, MISMATCH" in run(runner, *arguments, status=1)
    run(runner, *arguments, "--tolerance", "0.02")
    assert "'order' is missing" in run(runner, *arguments[:2], status=2)
    assert "one of 'x' 'order'" in run(runner, "--input", "z=z.npy", status=2)
    assert "whole number" in run(runner, "--runs", "many", status=2)
    np.save(tmp_path / "x", np.zeros((11, 32)))
    assert "holds '<f8', but 'x' is '<f4'" in run(runner, *arguments, status=2)
    np.save(tmp_path / "x", np.zeros((11, 31), "f4"))
    assert "input 'x' has shape [11, 31], but axis 1 must be 32" in run(runner, *arguments, status=2)


def test_the_best_x86_level_is_picked_and_a_lacking_cpu_gets_an_error(tmp_path):
    need("qemu-x86_64")
    levels = {"v2": ("sse4.2",), "v3": ("sse4.2", "avx2"), "v4": ("sse4.2", "avx2", "avx512f")}
    variants = []
    for seed, (name, features) in enumerate(levels.items()):
        # Only v3 has the weights that give the expected answer.
        variants.append(
            toy.cpu_variant(3, target=replace(toy.BASELINE, name=name, features=features), seed=(seed - 1) % 3)
        )
    write_package(Program("model", {}, tuple(variants)), tmp_path / "package", runner=True)
    command = (tmp_path / "package" / "model-runner", *toy.runner_arguments(tmp_path, 3))
    run("qemu-x86_64", "-cpu", "Haswell", *command)
    run("qemu-x86_64", "-cpu", "Nehalem", *command, status=1)
    assert "lacks sse4.2, which a package compiled for v2" in run("qemu-x86_64", "-cpu", "core2duo", *command, status=2)
