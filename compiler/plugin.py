"""What a plug-in builds on. Of these classes' members, those that docs/research.md names are public."""

from sketchfuse.codegen.cost import overhead_seconds as surroundings
from sketchfuse.codegen.cpu.loops import native_lanes, vectors
from sketchfuse.codegen.schedule import Job, Schedule, within
from sketchfuse.ir.fusion.placement import Form
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict

from .fusion.grouping import Group, Grouping, Proposal
from .fusion.policies import Policy

__all__ = [
    "ACCEPTED", "Form", "Group", "Grouping", "Job", "Policy", "Proposal", "Schedule", "Sketch", "Verdict",
    "native_lanes", "surroundings", "vectors", "within",
]  # fmt: skip
