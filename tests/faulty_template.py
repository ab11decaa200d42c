"""A plug-in whose template offers a config that goes wrong, in the way that the sketch's last extent selects."""

import os
from dataclasses import dataclass

from sketchfuse.codegen.cpu.map import Pointwise
from sketchfuse.compiler.plugin import Schedule, vectors

FAULTS = {16: "none", 17: "wrong", 18: "crash", 19: "raise", 20: "crash-building", 21: "hang"}


@dataclass(frozen=True)
class Faulty(Schedule):
    name = "faulty"
    lanes: int
    tasks: int
    fault: str

    @classmethod
    def suits(cls, job):
        return Pointwise.suits(job)

    @classmethod
    def candidates(cls, job):
        return [cls(4, 1, FAULTS[job.sketch.outputs[0].shape[-1]])]

    def estimate(self, job):
        return 1.01 * Pointwise(self.lanes, self.tasks).estimate(job)

    def emit(self, job, new_function):
        from tvm import tirx

        if self.fault == "raise":
            raise ValueError("no such\nloop")
        if self.fault == "crash-building":
            os.kill(os.getpid(), 9)
        function = new_function()
        if self.fault in ("crash", "hang"):
            function.code.append(
                tirx.Evaluate(tirx.call_extern("int32", "abort" if self.fault == "crash" else "pause"))
            )
        (x,), (y,) = job.sketch.inputs, job.sketch.outputs
        function.task(1)
        if self.fault == "wrong":
            with function.code.loop("at", y.shape[0]) as at:
                function.tensor(y).store((at,), function.tensor(x).load(at))
        else:
            vectors(function.code, y.shape[0], self.lanes, lambda at: function.elements.finish((at,)))


TEMPLATES = [Faulty]
