"""Refuses, before anything is unrolled, blocks and loops that are sure to pass a limit."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from . import limits
from .syntax import Fault, Tree, spelling
from .terms import FUNCTIONS


class _Least(NamedTuple):
    operators: int = 0
    steps: int = 0


def check_growth(body: Tree, blocks: Mapping[str, Tree], operators: Collection[str]) -> None:
    """Counts only what does not depend on a value. Unrolling meets the same limits for the rest."""
    by_block: dict[str, _Least] = {}

    def of_block(name: str, depth: int) -> _Least:
        if name not in by_block and depth < limits.NESTING:
            by_block[name] = _Least()  # What a recursive call counts for.
            by_block[name] = of_body(blocks[name].children[3], _variables(blocks[name]), depth + 1)
        return by_block.get(name, _Least())

    def of_body(body: Tree, variables: set[str], depth: int) -> _Least:
        """At depth 0 statements stand as they were written, and are no growth."""
        count = steps = 0
        for statement in body.children:
            steps += depth > 0
            parts = []
            if statement.data == "loop":
                if depth < limits.NESTING and (turns := _turns(statement.children[1], {*variables, *blocks})):
                    turn = of_body(statement.children[2], variables, depth + 1)
                    parts.append(_Least(turns * turn.operators, turns * (turn.steps + 1)))
            elif blocks or depth:
                for name in (spelling(call.children[0]) for call in statement.find_data("call")):
                    if name in blocks and name not in variables:
                        parts.append(of_block(name, depth))
                    elif depth and name in operators and name not in FUNCTIONS and name not in variables:
                        count += 1
            count, steps = count + sum(part.operators for part in parts), steps + sum(part.steps for part in parts)
            if not depth and count > limits.OPERATORS:
                raise Fault(statement, limits.too_many_operators())
            if not depth and steps > limits.STEPS:
                raise Fault(statement, limits.too_many_steps())
        return _Least(count, steps)

    of_body(body, _variables(body), 0)


def _variables(tree: Tree) -> set[str]:
    """Any of these may hold a word, and so stand for another operator or block."""
    targets = (name for left_side in tree.find_data("targets") for name in left_side.children)
    return set(map(spelling, (*targets, *(parameter.children[0] for parameter in tree.find_data("parameter")))))


def _turns(items: Tree, hidden: Collection[str]) -> int:
    if items.data == "list":
        return len(items.children)
    if items.data == "call" and spelling(items.children[0]) == "range" and "range" not in hidden:
        bounds = items.children[1].children
        text = spelling(bounds[0]) if len(bounds) == 1 and bounds[0].data == "number" else ""
        # A longer range has a refusal of its own.
        if text.isdigit() and len(text) < 20 and int(text) <= limits.OPERATORS:
            return int(text)
    return 0
