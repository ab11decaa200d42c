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
from sketchfuse.runtime.cache import cache_folder, trim
from sketchfuse.runtime.opencl import C_SOURCES

from .objects import architecture_of
from .processes import run_program

_GLIBC = "2.28"
_COMPILE = ("-c", "-std=gnu11", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-sanitize=undefined")
_CACHE_BYTES, _CACHE_FILES = 32 << 20, 512
_ZIG_CACHE = "zig-global"
_ZIG_SCRATCH = ("z", "tmp")
"""The parts of zig's cache that it needs only while it builds the rest. They are twenty times as large."""


def compiler_command(cc: str | None) -> tuple[str, ...]:
    """The user's C compiler, or else zig's. Callers may ask before they spend time compiling."""
    if cc is not None:
        try:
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

    def runtime_objects(self, names: Sequence[str]) -> list[bytes]:
        """The runtime's files of these names, compiled; from the user's cache when they are there."""
        key = self._key(*(source.read_bytes() for source in sorted(C_SOURCES.iterdir())))
        # The user's compiler may be a script, or read headers, that no key would cover.
        cache = cache_folder("objects") if self.is_zig else None

        def fetch(name: str) -> bytes:
            entry = cache and cache / f"{key}-{name}"
            if entry and (content := _read_entry(entry)):
                return content
            content = self.compile(name, (C_SOURCES / f"{name}.c").read_text(encoding="utf-8")).read_bytes()
            if (found := architecture_of(content)) != self.architecture:
                raise UserError(
                    f"{self.command[0]} compiles for {found}, not {self.architecture}; "
                    "give --cc a cross compiler, or leave it out"
                )
            if entry:
                _write_entry(entry, content)
            return content

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            return list(threads.map(fetch, names))

    def link(self, objects: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> None:
        names = [path.name for path in objects]
        with self._zig_cache_kept():
            self._run([*self.command, "-O2", "-s", *flags, *names, "-o", output.name, "-lm", "-lpthread", "-ldl"])
        (self.folder / output.name).rename(output)

    def _key(self, *contents: bytes) -> str:
        compiler = Path(self.command[0]).stat()
        identity = repr((self.command, _COMPILE, compiler.st_size, compiler.st_mtime_ns)).encode()
        return hashlib.sha256(b"".join((identity, *contents))).hexdigest()[:32]

    @contextlib.contextmanager
    def _zig_cache_kept(self) -> Iterator[None]:
        """Gives zig what it built for earlier links, such as the C library's stubs, which take seconds.

        Zig links whatever it finds in its cache, and fails if it cannot write there. So it works on a copy in our
        folder, and the user's cache holds one checked entry.
        """
        cache, folder = cache_folder("zig") if self.is_zig else None, self.folder / _ZIG_CACHE
        entry = cache and cache / self._key()
        if entry and not _zig_products(folder) and (content := _read_entry(entry)):
            zipfile.ZipFile(io.BytesIO(content)).extractall(folder)
        before = _zig_products(folder)
        yield
        if entry and (products := _zig_products(folder)) != before:
            packed = io.BytesIO()
            with zipfile.ZipFile(packed, "w") as archive:
                for name in products:
                    archive.writestr(name, (folder / name).read_bytes())
            _write_entry(entry, packed.getvalue())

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


def _read_entry(path: Path) -> bytes | None:
    """An entry starts with its digest, which shows up damage and a write that is still going on."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


def _write_entry(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        path.write_bytes(hashlib.sha256(content).digest() + content)
        trim(path.parent, _CACHE_BYTES, _CACHE_FILES)
