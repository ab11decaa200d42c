"""Stands for a plug-in written against the first release. It must never be edited to suit the compiler."""

from dataclasses import dataclass

from sketchfuse.compiler.plugin import (
    ACCEPTED,
    Form,
    Policy,
    Schedule,
    Verdict,
    native_lanes,
    surroundings,
    vectors,
    within,
)
from sketchfuse.ir import DType, ops


def merge_everything(grouping):
    for producer, consumer in grouping.edges():
        first, second = grouping.current(producer), grouping.current(consumer)
        if first is not second and second in grouping.consumers(first) and first in grouping.producers(second):
            proposal = grouping.propose(first, second)
            if proposal and proposal.verdict and proposal.saving <= first.seconds + second.seconds:
                grouping.merge(proposal)
    assert all(group.sketch.outputs for group in grouping.groups)


def no_tanh_of_exp(sketch):
    powers = [node.output for node in sketch.nodes if isinstance(node.operator, ops.Exp)]
    for node in sketch.nodes:
        if isinstance(node.operator, ops.Tanh) and node.inputs[0] in powers:
            return Verdict("old", f"{node.output.name} stays apart")
    return ACCEPTED


@dataclass(frozen=True)
class Old(Schedule):
    name = "old"
    lanes: int

    @classmethod
    def suits(cls, job):
        tensors = (*job.sketch.inputs, *job.sketch.outputs)
        is_plain = all(
            each.dtype == DType.F32 and each.shape == job.domain and not each.is_constant for each in tensors
        )
        return job.is_cpu and job.form is Form.MAP and not job.sketch.roots and is_plain and len(job.domain) == 3

    @classmethod
    def candidates(cls, job):
        return [cls(native_lanes(job))]

    def supports(self, job):
        return within(self.name, lanes=(self.lanes, 64))

    def estimate(self, job):
        return surroundings(job) / job.sketch.outputs[0].type.largest_bytes

    def emit(self, job, new_function):
        function = new_function()
        (plane,) = function.task(job.domain[0])
        with function.code.loop("row", job.domain[1]) as row:

            def compute(columns):
                function.elements.read(job.sketch.inputs[0], (plane, row, columns))
                function.elements.finish((plane, row, columns))

            vectors(function.code, job.domain[2], self.lanes, compute)


POLICIES = [Policy("old", merge_everything, rules=())]
RULES = [no_tanh_of_exp]
TEMPLATES = [Old]


def COST_MODEL(job, schedule):
    return schedule.estimate(job)
