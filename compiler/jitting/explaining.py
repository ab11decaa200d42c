"""A plan as a few lines of text, for a notebook."""

from sketchfuse.codegen.plan.planner import Plan

from ..system.wording import counted
from ..workbench.report import describe


def explanation(plan: Plan) -> str:
    report = describe(plan)
    lines = [f"{report['model']}: {counted(len(report['sketches']), 'kernel')} for {report['target']}"]
    for sketch in report["sketches"]:
        operators = ", ".join(component["operator"] for component in sketch["components"])
        lines.append(f"{sketch['name']}, estimated at {sketch['estimated_seconds'] * 1e6:.1f} us: {operators}")
        lines.append(f"  from {', '.join(sketch['nodes'])}")
    for edge in report["unfused"]:
        lines.append(f"not fused, {edge['producer']} to {edge['consumer']} ({edge['rule']}): {edge['reason']}")
    return "\n".join(lines)
