"""Keeps built packages and kernels under the user's cache folder, by a digest of everything that went into them.

An entry is one file that is checked as it is read. Processes therefore share the folder without locks, and an entry
that is damaged or deleted is only a miss.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import pickle
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from sketchfuse import codegen, ir, runtime
from sketchfuse.codegen.build import Code
from sketchfuse.codegen.package.folder import staged
from sketchfuse.codegen.step import Step
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.printer import call_text, to_text
from sketchfuse.runtime.cache import cache_folder, read_entry, trim, write_entry

from ..passes.blocks import cut_into_blocks, in_each_block
from ..passes.decompose import decompose

MOST_BYTES = 2 << 30
MOST_ENTRIES = 512
MOST_KERNEL_BYTES = 256 << 20
MOST_KERNELS = 4096

_HUGE_PAGE = 2 << 20
"""Linux keeps a file in huge pages only if it was written in pieces this large, and weights then stream faster."""
_ZIP_MODE_SHIFT = 16
"""A zip file keeps a Unix mode in the high half of a member's attributes."""
_TOOLS = ("apache-tvm", "apache-tvm-ffi", "ziglang", "numpy", "ml_dtypes")
_DAMAGE = (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


def fingerprint(graphs: Iterable[Graph], settings: object, sources: Iterable[Path] = ()) -> str:
    """Names what compiling these graphs gives.

    `settings` holds the targets and options, and its `repr` must be the same in every process. `sources` are the
    other files or folders that have a say, such as plug-ins.
    """
    digest = hashlib.sha256(repr((_compiler_digest(), settings, [_digest_of(path) for path in sources])).encode())
    # A composite's name says nothing of what it does today: it may have been defined again, or read a global.
    for graph in (in_each_block(cut_into_blocks(graph), decompose) for graph in graphs):
        digest.update(repr((to_text(graph), _provenance(graph))).encode())
        for value in graph.constants:
            digest.update(np.ascontiguousarray(value.data).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def is_covered(graph: Graph) -> bool:
    """Whether a fingerprint holds all that the graph means. It holds the code of our own components only."""

    def has_only_ours(graph: Graph) -> bool:
        return _are_ours(node.operator for node in graph.nodes)

    return has_only_ours(graph) or has_only_ours(decompose(graph))


def _are_ours(instances: Iterable[object]) -> bool:
    packages = f"{ir.__name__}.", f"{codegen.__name__}."
    return all(type(instance).__module__.startswith(packages) for instance in instances)


def _provenance(graph: Graph) -> list[object]:
    """What fusion and the manifest know of the operators that the components came from."""
    numbers = {source: number for number, source in enumerate(dict.fromkeys(node.source for node in graph.nodes))}
    operators = [
        (call_text(source.operator), source.operator.acl_class, source.operands) for source in numbers if source
    ]
    return [operators, [(node.origins, numbers[node.source]) for node in graph.nodes]]


@dataclass(frozen=True)
class KernelCache:
    """The code of steps, by their digests. A step holds only components, whatever composite they came from."""

    folder: Path | None = None
    """None for a cache that keeps nothing."""
    context: str = ""
    """Stands for all that has a say in the code, other than the step."""

    @staticmethod
    def of(name: str, plugins: Iterable[Path]) -> "KernelCache":
        return KernelCache(cache_folder("kernels"), fingerprint((), name, plugins))

    def fetch(self, step: Step, digest: str) -> Code | None:
        entry = self._entry(step, digest)
        content = entry and read_entry(entry)
        return pickle.loads(content) if content else None

    def keep(self, step: Step, digest: str, code: Code) -> None:
        if entry := self._entry(step, digest):
            write_entry(entry, pickle.dumps(code))

    def trim(self) -> None:
        if self.folder:
            trim(self.folder, MOST_KERNEL_BYTES, MOST_KERNELS)

    def _entry(self, step: Step, digest: str) -> Path | None:
        # A template or a component of the user's can change through files that no key would cover.
        if self.folder and _are_ours((step.schedule, *(node.operator for node in step.sketch.nodes))):
            return self.folder / hashlib.sha256(f"{self.context}{digest}".encode()).hexdigest()
        return None


def provide(key: str, folder: str | os.PathLike[str], write: Callable[[Path], None]) -> bool:
    """Put the package for `key` in `folder`, calling `write` only on a miss. Says whether the cache had it."""
    entries = cache_folder("packages")
    # The entry is made from the staged copy, since another process may write to `folder` at any time.
    with staged(Path(folder)) as (package, _):
        if entries is not None and _restore(entries / key, package):
            return True
        write(package)
        if entries is not None:
            # A full or read-only cache must not fail the build.
            with contextlib.suppress(OSError):
                _store(package, entries / key)
    return False


def _restore(entry: Path, package: Path) -> bool:
    try:
        with zipfile.ZipFile(entry) as archive:
            if archive.comment != _seal(entry, archive.namelist()):
                return False
            for member in archive.infolist():
                file = package / Path(member.filename).name
                with archive.open(member) as source, file.open("wb") as target:
                    shutil.copyfileobj(source, target, _HUGE_PAGE)
                if member.external_attr >> _ZIP_MODE_SHIFT & stat.S_IXUSR:
                    _make_executable(file)
    except _DAMAGE:
        shutil.rmtree(package)
        package.mkdir()
        return False
    with contextlib.suppress(OSError):
        os.utime(entry)
    return True


def _make_executable(file: Path) -> None:
    """For whoever may read it, which the umask has decided."""
    mode = file.stat().st_mode
    file.chmod(mode | (mode & 0o444) >> 2)


def _store(package: Path, entry: Path) -> None:
    files = sorted(package.iterdir())
    if sum(file.stat().st_size for file in files) > MOST_BYTES // 2:
        return
    descriptor, partial = tempfile.mkstemp(dir=entry.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as stream, zipfile.ZipFile(stream, "w") as archive:
            archive.comment = _seal(entry, [file.name for file in files])
            for file in files:
                member = zipfile.ZipInfo.from_file(file, file.name, strict_timestamps=False)
                with file.open("rb") as source, archive.open(member, "w") as target:
                    shutil.copyfileobj(source, target, _HUGE_PAGE)
        Path(partial).replace(entry)
    finally:
        Path(partial).unlink(missing_ok=True)
    trim(entry.parent, MOST_BYTES, MOST_ENTRIES)


def _seal(entry: Path, names: list[str]) -> bytes:
    """A zip file checks each member's bytes, but not that every member is there."""
    return hashlib.sha256(repr((entry.name, names)).encode()).hexdigest().encode()


@cache
def _compiler_digest() -> str:
    folders = [Path(__file__).parents[1], *(Path(package.__path__[0]) for package in (ir, runtime, codegen))]
    return repr((list(map(_digest_of, folders)), [_version(tool) for tool in _TOOLS]))


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _digest_of(source: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
        if file.is_file() and "__pycache__" not in file.relative_to(source).parts:
            digest.update(os.fsencode(file.relative_to(source)) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
