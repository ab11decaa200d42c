"""Writes a variant's host program as a C function, over the calls that runtime/c/tables.h declares."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from sketchfuse.ir import host, index
from sketchfuse.ir.index import Dimension, Symbol
from sketchfuse.ir.ops.control import SEED_BITS

from ..program import BlockKernels, HostProgram, Variant
from .spelling import c_size, c_string

_LONGEST_FORMULAS = 400
"""In characters, so that they leave room for the rest of a message."""


def host_function(name: str, variant: Variant, program: HostProgram, values: Mapping[Dimension, int]) -> str:
    """`values` numbers the sizes that the runtime reads: extents, and counts of tasks."""
    writer = _Writer(variant, program, values)
    extents = (extent for tensor in variant.outputs.values() for extent in tensor.shape)
    body = ["int64_t read;", "(void)sizes, (void)values, (void)read;", *writer.lines(program.statements)]
    body += [*writer.updates(extents), "return SKETCHFUSE_OK;"]
    return "\n".join(_braced(f"static sketchfuse_status {name}(Host *host, int64_t *sizes, int64_t *values)", body))


def _braced(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"    {line}" for line in body), "}"]


@dataclass(frozen=True)
class _Writer:
    variant: Variant
    program: HostProgram
    values: Mapping[Dimension, int]

    @cached_property
    def _first_launches(self) -> list[int]:
        """Of each kernel, and then their number."""
        prepared = sum(len(kernel.launches) for kernel in self.variant.prepare)
        return list(itertools.accumulate((len(kernel.launches) for kernel in self.variant.kernels), initial=prepared))

    def lines(self, statements: Sequence[host.Statement]) -> Iterator[str]:
        for statement in statements:
            match statement:
                case host.Run(block):
                    yield from self._run(self.program.blocks[block])
                case host.Read(symbol, place, node):
                    yield from (self._read(place), *self._set(symbol, "read", node))
                case host.Assign(sizes, node):
                    yield from _braced("", self._assign(sizes, node))
                case host.Draw(low, high):
                    mask = (1 << SEED_BITS) - 1
                    yield "read = (int64_t)host_draw(host);"
                    yield f"{self._symbol(low)} = read & {mask}, {self._symbol(high)} = read >> {SEED_BITS} & {mask};"
                case host.Choose(condition, then, otherwise):
                    yield self._read(condition)
                    yield from (*_braced("if (read)", self.lines(then)), *_braced("else", self.lines(otherwise)))
                case host.Repeat():
                    yield from _braced("for (int64_t turn = 0;; turn++)", self._turn(statement))

    def updates(self, sizes: Iterable[Dimension]) -> list[str]:
        """Brings up to date the values of those sizes that depend on data."""
        computed = filter(self.variant.is_computed, dict.fromkeys(sizes))
        return [f"values[{self.values[size]}] = {self._size(size)};" for size in computed]

    def _run(self, block: BlockKernels) -> Iterator[str]:
        for agreement in block.agreements:
            sizes = f"{self._size(agreement.actual)}, {self._size(agreement.assumed)}"
            formulas = f"{agreement.actual} and {agreement.assumed}"[:_LONGEST_FORMULAS]
            yield f"TRY(host_agree(host, {sizes}, {c_string(agreement.node)}, {c_string(formulas)}));"
        launches = (launch for number in block.kernels for launch in self.variant.kernels[number].launches)
        yield from self.updates(count for launch in launches for count in launch.counts)
        first, end = self._first_launches[block.kernels.start], self._first_launches[block.kernels.stop]
        yield f"TRY(host_launch(host, {first}, {end}));"

    def _assign(self, sizes: Mapping[Symbol, Dimension], node: str) -> Iterator[str]:
        yield f"const int64_t next[] = {{{', '.join(map(self._size, sizes.values()))}}};"
        for number, (symbol, size) in enumerate(sizes.items()):
            fits = index.at_most(symbol.low, size) and index.at_most(size, symbol.high)
            yield from self._set(symbol, f"next[{number}]", None if fits else node)

    def _turn(self, loop: host.Repeat) -> Iterator[str]:
        if loop.turns:
            yield f"{self._symbol(loop.turns)} = turn;"
        if loop.count is not None:
            yield f"if (turn >= {self._size(loop.count)}) break;"
        if loop.condition:
            yield from (self._read(loop.condition), "if (!read) break;")
        yield f"TRY(host_turn(host, {c_string(loop.node)}));"
        if loop.turns:
            yield from self._set(loop.turns, "turn + 1", loop.node)
        if loop.turn:
            yield from self._set(loop.turn, "turn", loop.node)
        yield from self.lines(loop.body)

    def _read(self, place: host.Place) -> str:
        where = self.program.buffers[place.buffer]
        offset = self._size(where.offset + place.offset * where.element_bytes)
        return (
            f"TRY(host_read(host, SPACE_{where.space.name}, {where.number}, {offset}, {where.element_bytes}, &read));"
        )

    def _set(self, symbol: Symbol, value: str, blamed: str | None) -> Iterator[str]:
        if blamed is not None:
            yield f"TRY(host_within(host, {value}, {symbol.low}, {symbol.high}, {c_string(blamed)}));"
        yield f"{self._symbol(symbol)} = {value};"

    def _symbol(self, symbol: Symbol) -> str:
        return f"sizes[{self.variant.symbols.index(symbol)}]"

    def _size(self, size: Dimension) -> str:
        return c_size(size, self.variant.symbols)
