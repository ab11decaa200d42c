"""A relaxed convolution treats denormal numbers as zero: some CPUs take a hundred cycles over each."""

from typing import Any

from tvm import tirx

from ...target.cpu import CpuTarget
from ..code import Code

X86_FLUSH = 0x8040
"""MXCSR's bits for flushing results and operands."""
ARM_FLUSH = 1 << 24
"""FPCR's bit for both."""


def flushing_denormals(code: Code, target: CpuTarget, body: Any) -> Any:
    """Run `body` in that mode, and give the thread its own mode back."""
    if target.architecture == "aarch64":
        saved = code.fresh("mode", "int64")
        enter, leave = (_call("llvm.aarch64.set.fpcr", mode) for mode in (saved | ARM_FLUSH, saved))
        return tirx.SeqStmt(
            [tirx.Bind(saved, tirx.call_llvm_intrin("int64", "llvm.aarch64.get.fpcr")), enter, body, leave]
        )
    modes = tirx.decl_buffer((2,), "int32", "modes", scope="local", layout=None)
    own, flushing = (tirx.BufferLoad(modes, [number]) for number in (0, 1))
    save = _call("llvm.x86.sse.stmxcsr", tirx.address_of(own))
    enter, leave = (_call("llvm.x86.sse.ldmxcsr", tirx.address_of(mode)) for mode in (flushing, own))
    return tirx.SeqStmt(
        [tirx.AllocBuffer(modes), save, tirx.BufferStore(modes, own | X86_FLUSH, [1]), enter, body, leave]
    )


def _call(intrinsic: str, argument: Any) -> Any:
    return tirx.Evaluate(tirx.call_llvm_intrin("void", intrinsic, argument))
