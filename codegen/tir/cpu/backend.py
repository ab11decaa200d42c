"""Has TVM and LLVM turn a CPU function into an object that needs none of TVM's runtime."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tvm
from tvm import tirx

from .features import llvm_attributes
from .function import CpuFunction

new_function = CpuFunction


def build(function: CpuFunction) -> bytes:
    with TemporaryDirectory() as folder:
        object_file = Path(folder, "kernel.o")
        _lower(function).write_to_file(str(object_file), "o")
        return object_file.read_bytes()


def source(function: CpuFunction) -> str:
    lines = _lower(function).inspect_source("asm").split(".Lfunc_end0:")[0].splitlines()
    return "\n".join(line for line in lines if not re.match(r"\s*(\.(loc|cfi|file|Ltmp)|#|//)", line))


def _lower(function: CpuFunction) -> Any:
    # Schedules are written out to the vector, so of TVM's pipeline only these passes have work to do.
    # Leaving out MakePackedAPI is what keeps the plain C calling convention.
    settings: dict[str, Any] = {"kind": "llvm", "mtriple": function.target.triple, "mcpu": function.target.llvm_cpu}
    settings["mattr"] = llvm_attributes(function.target)
    if function.code.fast_math:
        # Infinities stay meaningful: a maximum starts from one, and masks hold them.
        # With `arcp`, LLVM estimates 1 / sqrt(x) in a way that gives NaN for 0.
        settings |= {f"fast-math-{flag}": True for flag in ("nsz", "contract")}
    target = tvm.target.Target(settings)
    module = tvm.IRModule({function.name: function.prim_func().with_attr("target", target)})
    module = tirx.transform.LowerIntrin()(tirx.transform.ConvertSSA()(tirx.transform.UnrollLoop()(module)))
    return tvm.get_global_func("target.build.llvm")(module, target)
