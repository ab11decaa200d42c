"""Another version of the compiler, to compare with."""

import compileall
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import click

ROOT = Path(__file__).parents[1]
RELEASE_ONE = "2e52c0f"
PACKAGES = ("ir", "runtime", "codegen", "compiler")
TOOLCHAIN = ("objects", "zig")
"""The parts of the cache that stay warm."""


def has_revision(revision):
    command = ["git", "cat-file", "-e", revision]
    return (
        bool(shutil.which("git")) and not subprocess.run(command, cwd=ROOT, capture_output=True, check=False).returncode
    )


def extract(revision, folder, *paths):
    """Write a revision's files, or those under `paths`, into `folder`."""
    archive = subprocess.run(["git", "archive", revision, *paths], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        raise click.ClickException(f"{revision} is neither a folder nor a revision: {archive.stderr.decode()}")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)


@dataclass(frozen=True)
class Checkout:
    """A copy of the sources, compiled to bytecode as pip would, with a cache of its own."""

    folder: Path

    @staticmethod
    def of(source, folder):
        sources = folder / "sketchfuse"
        sources.mkdir(parents=True)
        if Path(source).is_dir():
            for package in PACKAGES:
                shutil.copytree(Path(source, package), sources / package)
        else:
            extract(source, sources, *PACKAGES)
        compileall.compile_dir(sources, quiet=1)
        return Checkout(folder)

    def compile(self, model, *flags):
        """The seconds that it took, and the last line of its standard error, which gives the stages."""
        environment = os.environ | {"PYTHONPATH": str(self.folder), "XDG_CACHE_HOME": str(self.folder / "cache")}
        command = [sys.executable, "-m", "sketchfuse.compiler", "compile", model, "-o", "package", *flags]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise click.ClickException(done.stderr.strip()[-2000:])
        return time.perf_counter() - start, done.stderr.strip().rpartition("\n")[2]

    def empty_cache(self):
        for part in (self.folder / "cache/sketchfuse").iterdir():
            if part.name not in TOOLCHAIN:
                shutil.rmtree(part)
