"""Names the kinds of fusion in a sketch, so that policies can order them and `--disable` can forbid them."""

from collections.abc import Collection

from sketchfuse.ir import ops
from sketchfuse.ir.fusion import placement
from sketchfuse.ir.fusion.compound import Attention, Chain, Siblings, compound, parts
from sketchfuse.ir.fusion.rules import Rule
from sketchfuse.ir.fusion.sketch import Sketch, is_floating, is_root
from sketchfuse.ir.fusion.verdict import ACCEPTED, Verdict

MERGES = ("elementwise", "epilogue", "prologue", "reductions", "siblings", "depth-first", "attention")
_COMPOUNDS = {Siblings: "siblings", Chain: "depth-first", Attention: "attention"}


def kinds_in(sketch: Sketch) -> set[str]:
    """Of a sketch that our rules accept."""
    found = {_COMPOUNDS[type(compound(sketch))]} if placement.form(sketch) is placement.Form.COMPOUND else set()
    for part in parts(sketch):
        working = [node for node in part.nodes if not is_floating(node) and not isinstance(node.operator, ops.Copy)]
        if len(working) < 2:
            continue
        if (form := placement.form(part)) in (placement.Form.MAP, placement.Form.ROWS):
            found.add("elementwise" if form is placement.Form.MAP else "reductions")
            continue
        (root,) = part.roots
        feeding = part.part(root.inputs).producers
        found |= {"prologue" if node.output in feeding else "epilogue" for node in working if not is_root(node)}
    return found


def forbid(disabled: Collection[str]) -> Rule:
    def rule(sketch: Sketch) -> Verdict:
        forbidden = sorted(kinds_in(sketch).intersection(disabled)) if disabled else []
        return Verdict("disabled", f"--disable {forbidden[0]} forbids it") if forbidden else ACCEPTED

    return rule
