"""Turns `.sf` text into a tree, and points at places in it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, TypeAlias

import lark
from lark import Token
from rich.cells import cell_len

from sketchfuse.ir.arguments import suggestion
from sketchfuse.ir.errors import UserError

from . import limits

Tree: TypeAlias = lark.Tree[Any]
Place: TypeAlias = Tree | Token

_SHOWN_COLUMNS = 80
_TOKEN_WORDS = {"_END": "the end of the line", "$END": "the end of the file", "NAME": "a name", "QUOTED": "quoted text"}
_INFIX = {"PLUS", "MINUS", "STAR", "SLASH", "FLOOR_SLASH", "PERCENT", "AT", "POWER"}
_TOP_LEVEL = ("model", "block", "dim", "metadata", "weights")


class Fault(Exception):
    """The text is wrong at this place. `Text.error` turns it into a message."""

    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(problem)
        self.place = place
        self.calls: list[Tree] = []
        """The block calls that led here, innermost first."""


@dataclass(frozen=True)
class Text:
    path: str
    content: str

    def parse(self) -> Tree:
        parser: Any = _parser().parse_interactive("")
        opened: list[Token] = []
        try:
            for token in _statement_ends(_parser().lex(self.content + "\n"), opened):
                parser.feed_token(token)
                if len(opened) > limits.NESTING:
                    raise self.error(Fault(token, f"brackets nest more than {limits.NESTING} deep"))
        except lark.UnexpectedCharacters as error:
            problem = "this quotation never closes" if error.char == '"' else f"unexpected character {error.char!r}"
            raise self._error_at(error.pos_in_stream or 0, problem) from None
        except lark.UnexpectedToken as error:
            raise self.error(Fault(error.token, _unexpected(error.token, parser.accepts(), opened))) from None
        if opened:
            raise self.error(Fault(opened[-1], f"this {opened[-1].value!r} never closes"))
        tree: Tree = parser.feed_eof()
        return tree

    def error(self, fault: Fault) -> UserError:
        calls = [f"in {spelling(call.children[0])!r}, called on line {call.meta.line}" for call in fault.calls]
        notes = calls if len(calls) <= 6 else [*calls[:3], "...", *calls[-2:]]
        start = fault.place.start_pos if isinstance(fault.place, Token) else getattr(fault.place.meta, "start_pos", 0)
        return self._error_at(start or 0, str(fault), notes)

    def _error_at(self, position: int, problem: str, notes: Iterable[str] = ()) -> UserError:
        start = self.content.rfind("\n", 0, position) + 1
        line, column = self.content.count("\n", 0, start) + 1, position - start + 1
        before = _printable(self.content[max(start, position - _SHOWN_COLUMNS) : position]).lstrip()
        after = _printable(self.content[position : position + _SHOWN_COLUMNS].partition("\n")[0]).rstrip()
        lines = [f"{self.path}:{line}:{column}: {problem}", f"  {before}{after}", f"  {' ' * cell_len(before)}^"]
        return UserError("\n".join([*lines, *(f"  {note}" for note in notes)]))


@contextmanager
def at(place: Place) -> Iterator[None]:
    """Blame this place for what is refused within."""
    try:
        yield
    except UserError as error:
        raise Fault(place, str(error)) from None


def spelling(name: Place) -> str:
    """The text that a name or a quotation stands for."""
    token: Any = name if isinstance(name, Token) else name.children[0]
    if token.type != "QUOTED":
        return str(token)
    try:
        text: str = json.loads(token, strict=False)
        text.encode()
    except ValueError:
        raise Fault(token, r"bad escape; quoted text takes those of JSON, such as \\, \" and \n") from None
    return text


@cache
def _parser() -> lark.Lark:
    grammar = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr", lexer="basic", propagate_positions=True)


def _statement_ends(tokens: Iterable[Token], opened: list[Token]) -> Iterator[Token]:
    """Leave one `_END` after each statement and none elsewhere, keeping the open brackets in `opened`."""
    within_statement, end = False, None
    for token in tokens:
        if token.type == "_END":
            if within_statement and not end and (not opened or opened[-1] == "{"):
                end = token
            continue
        if within_statement and (end or token == "}") and token not in ("{", "->"):
            yield end or Token.new_borrow_pos("_END", "}", token)
        yield token
        within_statement, end = token != "{", None
        if token in ("(", "[", "{"):
            opened.append(token)
        elif token in (")", "]", "}"):
            opened.pop()
    if end:
        yield end


def _unexpected(token: Token, accepted: set[str], opened: list[Token]) -> str:
    def word(terminal: str) -> str:
        return _TOKEN_WORDS.get(terminal) or repr(_parser().get_terminal(terminal).pattern.value)

    if token.type == "FLOOR_SLASH":
        return "unexpected '//'; a comment starts with '#'"
    if "$END" in accepted:
        if token == "version" and token.start_pos == 0:
            return "this looks like a Git LFS pointer, not a model; fetch the file with 'git lfs pull'"
        return f"expected one of {', '.join(_TOP_LEVEL)}{suggestion(token, _TOP_LEVEL)}"
    if "NUMBER" in accepted:
        wanted = "a value"
    elif "NAME" in accepted and token.type in ("FOR", "IN", "TRUE", "FALSE", "NONE", "INF", "NAN"):
        return f'{token.value!r} is a reserved word; as a name, write "{token}"'
    else:
        # Most words are also names, and any value can be carried on. Listing those hides the likely repair.
        soft = {
            terminal
            for terminal in accepted
            if "NAME" in accepted and terminal.lower() in (*_TOP_LEVEL, "weight", "seeded")
        }
        noise = _INFIX | {"LSQB", "LPAR"} if "PLUS" in accepted else {"QUOTED", "CONSTANT"} if soft else set()
        wanted = " or ".join(sorted(set(map(word, accepted - soft - noise)) - {"'.shape'"}))
    found = _TOKEN_WORDS["_END"] if token == "\n" else repr(token.value[:40])
    problem = f"expected {wanted}, but found {found}"
    if opened and opened[-1] != "{" and opened[-1].line != token.line:
        problem += f"; the {opened[-1].value!r} on line {opened[-1].line} is still open"
    return problem


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " if letter.isspace() else "?" for letter in text)
