"""The one refusal that the Sketch API keeps for the sake of release 1's programs.

That release's manual showed `check` with a softmax down the rows of a convolution's image, and asserted that it is
refused. Programs that follow it must go on working. `compile` and `jit` may still fuse the two.
"""

from sketchfuse.ir import ops
from sketchfuse.ir.fusion.sketch import Sketch
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict


def no_softmax_down_an_image(sketch: Sketch) -> Verdict:
    """Judges operators as the user wrote them."""
    heights = {}  # The axis of the height, for a convolution's result and all of its shape that follows from it.
    for node in sketch.nodes:
        operator, result = node.operator, node.outputs[0]
        if isinstance(operator, ops.Conv2d):
            heights[result] = operator.layout.index("H")
        elif images := [value for value in node.inputs if value in heights and value.shape == result.shape]:
            heights[result] = heights[images[0]]
            if isinstance(operator, ops.Softmax) and operator.axis % result.rank == heights[result]:
                return Verdict("image-softmax", "a softmax along a convolution's height needs a sketch of its own")
    return ACCEPTED
