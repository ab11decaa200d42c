"""A CPU schedule template for elementwise sketches: a task for each slice of the last two axes.

sketchfuse verify examples/demo.sf --plugin examples/plugins/slices.py --fusion none
"""

from dataclasses import dataclass

from sketchfuse.compiler.plugin import Form, Schedule, native_lanes, surroundings, vectors, within


@dataclass(frozen=True)
class Slices(Schedule):
    name = "slices"
    lanes: int

    @classmethod
    def suits(cls, job):
        return job.is_cpu and job.form is Form.MAP and len(job.domain) > 2

    @classmethod
    def candidates(cls, job):
        return [cls(lanes=native_lanes(job))]

    def supports(self, job):
        return within(self.name, lanes=(self.lanes, 64))

    def estimate(self, job):
        # As much as the built-in template, and a plug-in's wins a tie.
        return surroundings(job)

    def emit(self, job, new_function):
        function = new_function()
        *outer, height, width = job.domain
        task = function.task(*outer)
        with function.code.loop("row", height) as row:
            # `finish` computes and stores whatever was fused into the sketch, here for one vector.
            vectors(function.code, width, self.lanes, lambda columns: function.elements.finish((*task, row, columns)))


TEMPLATES = [Slices]
