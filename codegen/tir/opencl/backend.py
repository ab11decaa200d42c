"""Has TVM print an OpenCL function, and chooses the options with which the driver builds it."""

import re

import tvm

from ...program import OpenClSource
from .code import UNROLLED
from .function import OpenClFunction

new_function = OpenClFunction


def build(function: OpenClFunction) -> OpenClSource:
    text = source(function)
    extensions = tuple(name for name in ("cl_khr_fp16", "cl_khr_fp64") if f"EXTENSION {name} : enable" in text)
    return OpenClSource(text, (function.name,), _options(function), extensions)


def source(function: OpenClFunction) -> str:
    # Schedules are written out to the work-item, so none of TVM's passes has work to do.
    target = tvm.target.Target({"kind": "opencl"})
    kernel = function.prim_func().with_attr({"target": target, "tirx.kernel_launch_params": []})
    module = tvm.get_global_func("target.build.opencl")(tvm.IRModule({function.name: kernel}), target)
    text = re.sub(r"^__kernel .*;\n", "", module.inspect_source(), flags=re.M)
    # Knowing the group's size, a driver keeps to the registers with which such a group can be launched.
    text = text.replace("__kernel ", f"__kernel __attribute__((reqd_work_group_size({function.group_size}, 1, 1)))\n")
    text = f"// Build options: {_options(function) or 'none'}\n{text}"
    return re.sub(rf"^( *)(?=for \(int {UNROLLED})", r"\1#pragma unroll\n\1", text, flags=re.M)


def _options(function: OpenClFunction) -> str:
    job = function.step.job
    if len(job.sketch.roots) == 1 and any(convolution.fast_relaxed_math for convolution in job.convolutions):
        return "-cl-fast-relaxed-math"
    if job.relaxed:
        # The same, except that infinities stay meaningful: a maximum starts from one, and masks hold them.
        return "-cl-unsafe-math-optimizations"
    return "-cl-fp32-correctly-rounded-divide-sqrt" if function.profile.exact_division else ""
