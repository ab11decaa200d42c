"""Compiles and links C: with the zig that pip installed, which can cross-link, or with the user's compiler."""

import contextlib
import hashlib
import importlib.util
import io
import os
import shlex
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sketchfuse.ir.errors import UserError
from sketchfuse.runtime.cache import cache_folder, read_entry, trim, write_entry
from sketchfuse.runtime.opencl import C_SOURCES

from .objects import architecture_of
from .processes import run_program

_GLIBC = "2.28"
_COMPILE = ("-c", "-std=gnu11", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-sanitize=undefined")
_CACHE_BYTES, _CACHE_FILES = 32 << 20, 512
_ENTRY_FORMAT = 2
"""Releases that share a cache would otherwise keep replacing each other's entries."""
_ZIG_CACHE = "zig-global"
_ZIG_SCRATCH = ("z", "tmp")
"""The parts of zig's cache that it needs only while it builds the rest. They are twenty times as large."""


def compiler_command(cc: str | None) -> tuple[str, ...]:
    """The user's C compiler, or else zig's. Callers may ask before they spend time compiling."""
    if cc is not None:
        try:
            # A path may have spaces in it, so the whole text is tried first.
            name, *flags = [cc] if shutil.which(cc) else shlex.split(cc) or [cc]
        except ValueError as error:
            raise UserError(f"--cc: {cc!r} is not a command as a shell reads it: {error}") from None
        if not (found := shutil.which(name)):
            raise UserError(f"there is no C compiler '{name}'; correct --cc, or leave it out to use ziglang's")
        return str(Path(found).absolute()), *flags
    ziglang = importlib.util.find_spec("ziglang")
    if ziglang is None or ziglang.origin is None:
        raise UserError("there is no C compiler; run `pip install ziglang`, or name one with --cc")
    return str(Path(ziglang.origin).with_name("zig")), "cc"


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    is_zig: bool
    architecture: str
    folder: Path
    """Where it works. Files go by relative names, so that no path ends up in a package."""

    @staticmethod
    def find(cc: str | None, architecture: str, folder: Path) -> "Toolchain":
        target = () if cc is not None else ("-target", f"{architecture}-linux-gnu.{_GLIBC}")
        return Toolchain((*compiler_command(cc), *target), cc is None, architecture, folder)

    def compile(self, name: str, source: str) -> Path:
        """Compile generated C, which may include the runtime's `tables.h`."""
        (self.folder / f"{name}.c").write_text(source, encoding="utf-8")
        self._run([*self.command, *_COMPILE, f"-I{C_SOURCES}", f"{name}.c", "-o", f"{name}.o"])
        return self.folder / f"{name}.o"

    def is_warm(self, names: Sequence[str]) -> bool:
        """Whether the user's cache seems to hold all that `prepare` gives."""
        return all(entry and os.access(entry, os.R_OK) for entry in (self._zig_entry(), *self._object_entries(names)))

    def prepare(self, names: Sequence[str]) -> dict[str, bytes]:
        """Does all that needs no kernel. Gives the runtime's files of these names, compiled."""
        # An earlier call may have been killed halfway.
        shutil.rmtree(self.folder / _ZIG_CACHE, ignore_errors=True)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            objects = dict(
                zip(names, threads.map(self._runtime_object, names, self._object_entries(names)), strict=True)
            )
        if (entry := self._zig_entry()) and not os.access(entry, os.R_OK):
            # Zig builds its own libraries at its first link.
            self.link([self.compile("empty", "")], self.folder / "empty.so", ["-shared"])
        return objects

    def _runtime_object(self, name: str, entry: Path | None) -> bytes:
        if entry and (content := read_entry(entry)):
            return content
        content = self.compile(name, (C_SOURCES / f"{name}.c").read_text(encoding="utf-8")).read_bytes()
        if (found := architecture_of(content)) != self.architecture:
            raise UserError(
                f"{self.command[0]} compiles for {found}, not {self.architecture}; "
                "give --cc a cross compiler, or leave it out"
            )
        if entry:
            _keep(entry, content)
        return content

    def link(self, objects: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> None:
        names = [path.name for path in objects]
        with self._zig_cache_kept():
            self._run([*self.command, "-O2", "-s", *flags, *names, "-o", output.name, "-lm", "-lpthread", "-ldl"])
        (self.folder / output.name).rename(output)

    def _object_entries(self, names: Sequence[str]) -> list[Path | None]:
        # The user's compiler may be a script, or read headers, that no key would cover.
        cache = cache_folder("objects") if self.is_zig else None
        key = self._key(*(source.read_bytes() for source in sorted(C_SOURCES.iterdir())))
        return [cache and cache / f"{key}-{name}" for name in names]

    def _zig_entry(self) -> Path | None:
        cache = cache_folder("zig") if self.is_zig else None
        return cache and cache / self._key()

    def _key(self, *contents: bytes) -> str:
        compiler = Path(self.command[0]).stat()
        identity = repr((self.command, _COMPILE, _ENTRY_FORMAT, compiler.st_size, compiler.st_mtime_ns)).encode()
        return hashlib.sha256(b"".join((identity, *contents))).hexdigest()[:32]

    @contextlib.contextmanager
    def _zig_cache_kept(self) -> Iterator[None]:
        """Gives zig what it built for earlier links, such as the C library's stubs, which take seconds.

        Zig links whatever it finds in its cache, and fails if it cannot write there. So it works on a copy in our
        folder, and the user's cache holds one checked entry.
        """
        entry, folder = self._zig_entry(), self.folder / _ZIG_CACHE
        if entry and not _zig_products(folder) and (content := read_entry(entry)):
            zipfile.ZipFile(io.BytesIO(content)).extractall(folder)
        before = _zig_products(folder)
        yield
        if entry and (products := _zig_products(folder)) != before:
            packed = io.BytesIO()
            with zipfile.ZipFile(packed, "w") as archive:
                for name in products:
                    archive.writestr(name, (folder / name).read_bytes())
            _keep(entry, packed.getvalue())

    def _run(self, command: Sequence[str]) -> None:
        environment = dict(os.environ)
        if self.is_zig:
            environment["ZIG_LOCAL_CACHE_DIR"] = str(self.folder / "zig")
            environment["ZIG_GLOBAL_CACHE_DIR"] = str(self.folder / _ZIG_CACHE)
        try:
            status, log = run_program(command, self.folder, environment)
        except OSError as error:
            reason = error.strerror or error
            raise UserError(f"cannot run the C compiler {command[0]}: {reason}; name one with --cc") from None
        if status and ("NoSpaceLeft" in log or "No space left" in log):
            raise UserError("the C compiler ran out of disk space; make room beside the package")
        if status:
            raise UserError(f"the C compiler {command[0]} failed; --cc names another\n{log[-2000:]}".strip())


def _zig_products(folder: Path) -> list[str]:
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(str(file) for file in files if file.parts[0] not in _ZIG_SCRATCH)


def _keep(entry: Path, content: bytes) -> None:
    write_entry(entry, content)
    trim(entry.parent, _CACHE_BYTES, _CACHE_FILES)
