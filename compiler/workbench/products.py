"""Which of a quantised model's products run on integers, and why the others do not."""

from sketchfuse.codegen.cpu.microkernels import micro_kernel, window_kernel
from sketchfuse.codegen.cpu.product import Direct
from sketchfuse.codegen.opencl.mma import Mma
from sketchfuse.codegen.opencl.product import ProductSchedule
from sketchfuse.codegen.opencl.tensor_cores import instruction_for
from sketchfuse.codegen.opencl.words import takes_words
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.step import Step
from sketchfuse.codegen.target.cpu import CpuTarget
from sketchfuse.ir import ops
from sketchfuse.ir.fusion.stencil import is_stencil
from sketchfuse.ir.graph import Node
from sketchfuse.ir.ops.components.contractions import Contraction

from ..passes.quantised import is_quantised
from ..passes.quantised.products import obstacle


def describe_products(plan: Plan) -> list[dict[str, object]]:
    """Empty for a model with nothing quantised."""
    steps = [step for step in plan.steps if not step.is_packing] if is_quantised(plan.graph) else []
    roots = ((step, root) for step in steps for root in step.sketch.roots if isinstance(root.operator, Contraction))
    return [_product(plan, step, root) for step, root in roots]


def _on_device(step: Step) -> str | None:
    if isinstance(step.schedule, Mma):
        return f"mma of {instruction_for(step.job, step.sketch.roots[0])}"
    return "dot of words" if isinstance(step.schedule, ProductSchedule) and takes_words(step.job) else None


def _product(plan: Plan, step: Step, root: Node) -> dict[str, object]:
    kernel = None
    if isinstance(plan.target, CpuTarget):
        is_window = is_stencil(root) and not isinstance(step.schedule, Direct)
        if is_window and isinstance(root.operator, ops.ByteConvolve):
            kernel = window_kernel(plan.target)
        else:
            kernel = micro_kernel(step.job, root)
    bits = 8 * kernel.inner.operand.size if kernel and kernel.inner and kernel.inner.instruction else 0
    on_integers = bits > 0 or root.output.dtype.is_integer
    if on_integers:
        reason = f"its first operand is rounded to {bits} bits, in blocks" if bits else ""
    else:
        reason = obstacle(root, plan.graph.producers.get) or "--disable integers forbids it"
    return {
        "result": root.output.name,
        "nodes": list(root.origins),
        "sketch": step.name,
        "integers": on_integers,
        "micro_kernel": str(kernel) if kernel else _on_device(step),
        "reason": reason,
    }
