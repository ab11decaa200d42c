"""What a plug-in builds on. Of these classes' members, those that the manual names are public."""

from sketchfuse.codegen.cost import overhead_seconds as surroundings
from sketchfuse.codegen.cpu.loops import native_lanes, vectors
from sketchfuse.codegen.schedule import Job, Schedule, within
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict

from .frontends.tracing.defining import define_operator
from .fusion.grouping import Group, Grouping, Proposal
from .fusion.policies import Policy
from .overrides.rewrites import Expression

__all__ = [
    "ACCEPTED", "Expression", "Form", "Group", "Grouping", "Job", "Policy", "Proposal", "Schedule", "Sketch",
    "Verdict", "define_operator", "native_lanes", "surroundings", "vectors", "within",
]  # fmt: skip
