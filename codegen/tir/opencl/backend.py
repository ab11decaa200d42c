"""Has TVM print an OpenCL function, and chooses the options with which the driver builds it."""

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...program import OpenClSource
from ...target.device import DeviceProfile
from ..scalar.vector import ROUNDED_PRODUCT
from . import words
from .code import helper_text
from .function import ENTER, OpenClFunction

new_function = OpenClFunction

_LOCAL_ARRAY = re.compile(r"^  __local (?P<type>(?P<element>\w+?)4) (?P<name>\w+)\[(?P<count>\d+)\];", re.M)
_LOOP_HEAD = re.compile(r"^(?P<indent> *)for \(int (?P<counter>\w+)", re.M)
_ELEMENT_BYTES = {"char": 1, "short": 2, "int": 4, "float": 4, "long": 8, "double": 8}
_SWIZZLED_BYTES = 1024
"""`wgmma` swizzles by the address, in a pattern that repeats after this."""


def build(function: OpenClFunction) -> OpenClSource:
    profile, printed = function.profile, _printed(function)
    text = _as_kernel(function, printed)
    extensions = tuple(name for name in ("cl_khr_fp16", "cl_khr_fp64") if f"EXTENSION {name} : enable" in text)
    instructions = function.nvidia.definitions if profile.compute_capability else ()
    helpers = (helper_text("barrier.cl"), *instructions, *_rounded_products(text))
    return OpenClSource(
        text,
        (function.name,),
        _options(function),
        (*extensions, *_architecture(profile)),
        (*helpers, helper_text("words.cl")) if f"{words.DOT}(" in text else helpers,
        _as_part(printed, function.group_size) if profile.stretch_items else "",
    )


def source(function: OpenClFunction) -> str:
    return _as_kernel(function, _printed(function))


def _printed(function: OpenClFunction) -> str:
    # Schedules are written out to the work-item, so none of TVM's passes has work to do.
    target = tvm.target.Target({"kind": "opencl"})
    kernel = function.prim_func().with_attr({"target": target, "tirx.kernel_launch_params": []})
    module = tvm.get_global_func("target.build.opencl")(tvm.IRModule({function.name: kernel}), target)
    text = re.sub(r"^__kernel .*;\n", "", module.inspect_source(), flags=re.M)
    if function.profile.twins:
        # Nothing is unrolled, since each twin has barriers, and a CPU's driver takes minutes over hundreds of those.
        # Oclgrind cannot run what `restrict` becomes in an inlined function.
        return text.replace("* restrict ", "* ")
    return _with_unroll_pragmas(text, kernel)


def _with_unroll_pragmas(text: str, kernel: Any) -> str:
    """TVM prints a loop in the same way whatever its kind."""
    loops: list[Any] = []
    tvm_ffi.structural_walk(kernel.body, (tirx.For, loops.append))
    unrolled = {loop.loop_var.name for loop in loops if loop.kind == tirx.ForKind.UNROLLED}

    def marked(head: re.Match[str]) -> str:
        return f"{head['indent']}#pragma unroll\n{head[0]}" if head["counter"] in unrolled else head[0]

    return _LOOP_HEAD.sub(marked, text)


def _rounded_products(text: str) -> list[str]:
    """A definition for each type that the text asks for. Without the pragma, NVIDIA fuses across statements too."""
    types = sorted(set(re.findall(rf"{ROUNDED_PRODUCT}(\w+)\(", text)))
    body = "#pragma OPENCL FP_CONTRACT OFF\n  return a * b;"
    return [f"static inline {type} {ROUNDED_PRODUCT}{type}({type} a, {type} b) {{\n{body}\n}}\n" for type in types]


def _as_kernel(function: OpenClFunction, text: str) -> str:
    text = re.sub(rf" *{ENTER}\(\);\n", "", text)
    # Knowing the group's size, a driver keeps to the registers with which such a group can be launched.
    # NVIDIA's then ignores any lower limit.
    size = f"__attribute__((reqd_work_group_size({function.group_size}, 1, 1)))\n"
    text = text if function.most_registers else text.replace("__kernel ", f"__kernel {size}")
    if function.nvidia.uses_wgmma:
        aligned = rf"  __local \g<type> \g<name>[\g<count>] __attribute__((aligned({_SWIZZLED_BYTES})));"
        text = _LOCAL_ARRAY.sub(aligned, text)
    return f"// Build options: {_options(function) or 'none'}\n{text}"


def _as_part(text: str, items: int) -> str:
    """A function that is told which work-group it is, and whose local arrays lie in memory that it is given."""
    text = re.sub(
        r"__kernel void (\w+)\(", r"SF_INLINE void \1_part(sf_gate *gate, int group, __local uchar *memory, ", text
    )
    text = text.replace("(int)get_group_id(0)", "group").replace("get_local_id(0)", f"(sf_item() % {items})")
    if ENTER in text:
        # With `restrict`, the compiler would be free to read a tensor before the wait.
        text = text.replace(f"{ENTER}()", f"{ENTER}(gate)").replace("* restrict ", "* ")
    # The widest elements come first, so that every array is aligned.
    arrays = sorted(_LOCAL_ARRAY.finditer(text), key=lambda array: -_ELEMENT_BYTES[array["element"].removeprefix("u")])
    start = "0"
    for array in arrays:
        type, name, count = array.group("type", "name", "count")
        text = text.replace(array[0], f"  __local {type} *{name} = (__local {type} *)(memory + {start});")
        start += f" + {count} * sizeof({type})"
    return text


def _architecture(profile: DeviceProfile) -> tuple[str, ...]:
    """The loader knows these two names beside OpenCL's extensions."""
    if not profile.compute_capability or profile.twins:
        return ()
    return ("sm_90a" if profile.has_wgmma else "sm_80",)


def _options(function: OpenClFunction) -> str:
    options = [_arithmetic(function)]
    if function.nvidia.uses_wgmma and not function.profile.twins:
        options.append("-DSF_WGMMA")
    if function.most_registers and not function.profile.twins:
        options.append(f"-cl-nv-maxrregcount={function.most_registers}")
    return " ".join(filter(None, options))


def _arithmetic(function: OpenClFunction) -> str:
    job = function.step.job
    if len(job.sketch.roots) == 1 and any(convolution.fast_relaxed_math for convolution in job.convolutions):
        return "-cl-fast-relaxed-math"
    if job.relaxed:
        # The same, except that infinities stay meaningful: a maximum starts from one, and masks hold them.
        return "-cl-unsafe-math-optimizations"
    return "-cl-fp32-correctly-rounded-divide-sqrt" if function.profile.exact_division else ""
