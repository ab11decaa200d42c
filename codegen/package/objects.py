"""Renames the symbols of ELF objects and archives them, for any architecture and with no binutils.

Renaming is what lets the runtime be compiled once and still carry each package's name.
"""

import shutil
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sketchfuse.ir.errors import CompilerBug

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_FILE_HEADER = struct.Struct("<18xH20xQ12xH")
"""The machine, where the section headers start, and their count."""
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SYMBOL_TABLE, _LOCAL_BINDING, _UNDEFINED_SECTION = 2, 0, 0
_MACHINES = {62: "x86_64", 183: "aarch64"}

_ARCHIVE_MAGIC = b"!<arch>\n"
_MEMBER_HEADER_BYTES = 60


class _Section(NamedTuple):
    """`Elf64_Shdr`."""

    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    information: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    position: int
    """Of its entry, which starts with the offset of its name."""
    name: str
    is_defined: bool


def architecture_of(content: bytes) -> str:
    machine = _FILE_HEADER.unpack_from(content)[0] if content.startswith(_ELF64_LITTLE_ENDIAN) else 0
    return _MACHINES.get(machine, "another kind of machine")


def _section_at(content: bytes, position: int) -> _Section:
    return _Section(*_SECTION.unpack_from(content, position))


def _table_headers(content: bytes) -> tuple[int, int]:
    """Where the section headers of the symbol table and of its strings lie."""
    _, first, count = _FILE_HEADER.unpack_from(content)
    for position in range(first, first + count * _SECTION.size, _SECTION.size):
        if (section := _section_at(content, position)).type == _SYMBOL_TABLE:
            return position, first + section.link * _SECTION.size
    raise CompilerBug("an object has no symbol table")


def _global_symbols(content: bytes) -> Iterator[_Symbol]:
    symbols, strings = (_section_at(content, position) for position in _table_headers(content))
    for position in range(symbols.offset, symbols.offset + symbols.size, _SYMBOL.size):
        name, binding_and_type, _, section, _, _ = _SYMBOL.unpack_from(content, position)
        if binding_and_type >> 4 != _LOCAL_BINDING:
            start = strings.offset + name
            yield _Symbol(position, content[start : content.index(0, start)].decode(), section != _UNDEFINED_SECTION)


def defined_symbols(content: bytes) -> list[str]:
    return [symbol.name for symbol in _global_symbols(content) if symbol.is_defined]


def rename_symbols(content: bytes, names: Mapping[str, str]) -> bytes:
    """Moves the string table to the end of the object, where it has room to grow."""
    _, header = _table_headers(content)
    table = _section_at(content, header)
    result, strings = bytearray(content), bytearray(content[table.offset : table.offset + table.size])
    for symbol in _global_symbols(content):
        if symbol.name in names:
            struct.pack_into("<I", result, symbol.position, len(strings))
            strings += names[symbol.name].encode() + b"\0"
    _SECTION.pack_into(result, header, *table._replace(offset=len(result), size=len(strings)))
    return bytes(result + strings) if len(strings) > table.size else content


def write_archive(path: Path, members: Mapping[Path, Sequence[str]]) -> None:
    """A static library of these objects, given the symbols that each defines. Names must fit in 15 characters."""

    def header(name: str, size: int) -> bytes:
        return f"{name + '/':<16}{0:<12}{0:<6}{0:<6}{644:<8}{size:<10}`\n".encode()

    # The first member is an index: a count of symbols, the position of each one's member, and their names.
    # Every member starts at an even position.
    names = b"".join(name.encode() + b"\0" for symbols in members.values() for name in symbols)
    names += bytes(len(names) % 2)
    count = sum(map(len, members.values()))
    index_size = 4 + 4 * count + len(names)
    position, offsets = len(_ARCHIVE_MAGIC) + _MEMBER_HEADER_BYTES + index_size, []
    for member, symbols in members.items():
        offsets += [position] * len(symbols)
        size = member.stat().st_size
        position += _MEMBER_HEADER_BYTES + size + size % 2
    with path.open("wb") as archive:
        archive.write(_ARCHIVE_MAGIC + header("", index_size) + struct.pack(f">{count + 1}I", count, *offsets) + names)
        for member in members:
            archive.write(header(member.name, member.stat().st_size))
            with member.open("rb") as content:
                shutil.copyfileobj(content, archive)
            archive.write(b"\n" * (archive.tell() % 2))
