"""Packages are written whole, reproducibly, and over nothing but an earlier package."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import toy_programs as toy
from c_tools import need

from sketchfuse.codegen.package import write_package
from sketchfuse.codegen.program import Weight
from sketchfuse.ir.errors import UserError
from sketchfuse.runtime import load


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def check(folder, rows, seed=0):
    given = toy.inputs(rows)
    np.testing.assert_array_equal(load(folder).run(given)["y"], toy.expected(given, seed))


@pytest.mark.parametrize("options", [{"runner": True}, {"cc": "gcc", "embed_weights": True}])
def test_the_same_program_gives_the_same_bytes(tmp_path, options):
    if "cc" in options:
        need(options["cc"])
    folders = (tmp_path / "a", tmp_path / "deeper" / "with space é")
    for folder in folders:
        write_package(toy.cpu_program(3), folder, **options)
    assert files(folders[0]) == files(folders[1])
    assert sorted(files(folders[0])) == sorted(["manifest.json", *load(folders[0]).manifest["files"]])
    check(folders[1], 3)


def test_an_earlier_package_is_replaced_and_other_files_stay(tmp_path):
    write_package(toy.cpu_program(3, name="old"), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    write_package(toy.cpu_program(4), tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not list(tmp_path.glob("*old*"))
    check(tmp_path, 4)

    (tmp_path / "next.h").write_text("mine")
    before = files(tmp_path)
    with pytest.raises(UserError, match=r"next\.h is not part of a package"):
        write_package(toy.cpu_program(3, name="next"), tmp_path)
    assert files(tmp_path) == before


def test_the_current_folder_and_a_link_stay_what_they_are(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    write_package(toy.cpu_program(3), tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    monkeypatch.chdir(tmp_path / "real")
    write_package(toy.cpu_program(4), ".")
    check(".", 4)


def test_a_place_that_holds_something_else_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 1, "files": []}')
    before = files(tmp_path)
    for place, message in [(".", "not a package"), ("manifest.json", "is a file"), ("manifest.json/x", "cannot write")]:
        with pytest.raises(UserError, match=message):
            write_package(toy.cpu_program(3), tmp_path / place)
    assert files(tmp_path) == before


def test_a_failure_leaves_nothing_behind(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    program = toy.cpu_program(3)
    write_package(program, tmp_path / "old")
    before = files(tmp_path)
    (variant,) = program.variants
    interrupted = replace(program, variants=(replace(variant, weights=(Weight(variant.weights[0].type, interrupt),)),))
    for folder in ("old", "new"):
        with pytest.raises(KeyboardInterrupt):
            write_package(interrupted, tmp_path / folder)
        for cc, message in [("false", "C compiler .* failed"), ("no-such-cc", "no C compiler 'no-such-cc'")]:
            with pytest.raises(UserError, match=message):
                write_package(program, tmp_path / folder, cc=cc)
    assert files(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_loaders_never_see_half_of_a_package(tmp_path):
    folder, programs = tmp_path / "package", [toy.cpu_program(3, seed=seed) for seed in range(6)]
    write_package(programs[0], folder)
    given = toy.inputs(3)
    with ThreadPoolExecutor(2) as threads:
        writes = [threads.submit(write_package, program, folder) for program in programs]
        while not all(write.done() for write in writes):
            result = load(folder, threads=1).run(given)["y"]
            assert any((result == toy.expected(given, seed)).all() for seed in range(6))
    assert [write.exception() for write in writes] == [None] * 6


@pytest.mark.parametrize("name", ["", "9lives", "my-net", "../up", "pthread", "m", "sketchfuse"])
def test_names_that_c_cannot_take(tmp_path, name):
    with pytest.raises(UserError, match="--name"):
        write_package(replace(toy.cpu_program(3), name=name), tmp_path)


def test_any_text_stays_text(tmp_path):
    need("cc")
    text = 'a*/ /* "b" \\ ??/ %s\n#error é package_run\\'
    (variant,) = toy.cpu_program(3).variants
    renamed = replace(variant, outputs={text: variant.outputs["y"]})
    write_package(replace(toy.cpu_program(3), metadata={text: text}, variants=(renamed,)), tmp_path)
    assert list(load(tmp_path).run(toy.inputs(3))) == [text]
    assert json.loads((tmp_path / "manifest.json").read_text())["metadata"] == {text: text}
    build = "cc -std=c99 -Wall -Wextra -pedantic -Werror example.c libmodel.a -lm -lpthread -ldl && ./a.out"
    assert subprocess.check_output(build, shell=True, cwd=tmp_path, text=True).startswith(f"{text}: 96 elements")
