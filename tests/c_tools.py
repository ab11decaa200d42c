"""Runs compilers, emulators and the programs that they make."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

LIBRARIES = ("-lm", "-lpthread", "-ldl")


def need(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed; .ci/run lists the Debian packages")


def run(*command, cwd=None, status=0, **environment):
    """A program that is named without a path is a tool, and the test is skipped without it."""
    if "/" not in str(command[0]):
        need(command[0])
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def qemu_aarch64():
    """The start of a command that runs an Arm program."""
    need("qemu-aarch64", "aarch64-linux-gnu-gcc")
    libc = run("aarch64-linux-gnu-gcc", "-print-file-name=libc.so.6").strip()
    return "qemu-aarch64", "-L", Path(libc).resolve().parents[1]
