"""What running needs of a package, read from a folder or from a blob. docs/packages.md defines both."""

import contextlib
import fcntl
import hashlib
import mmap
import os
import struct
from collections.abc import Iterator
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, TypeAlias

from .errors import PackageError
from .manifest import FORMAT, MANIFEST, Manifest, check_format, parse_manifest

Bytes: TypeAlias = bytes | bytearray | memoryview

_MAGIC = b"SFBLOB\r\n"
_HEADER = struct.Struct("<8sQ32s5Q")
"""The magic, the format, a digest, and the size of each section: id, manifest, library, binaries and weights."""
_REMEDY = "configure or compile it again"


class Contents(NamedTuple):
    place: str
    """For messages."""
    id: str
    manifest_text: bytes
    manifest: Manifest
    library: bytes
    binaries: bytes
    """Built OpenCL programs."""
    weights: bytes | memoryview | mmap.mmap
    """Empty when the library embeds them."""


def read_folder(folder: Path) -> Contents:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise PackageError(f"{folder} {problem}; give the folder that `sketchfuse compile` wrote")
    try:
        with locked(folder, fcntl.LOCK_SH):
            if not (folder / MANIFEST).exists():
                raise PackageError(f"{folder} is not a package: it has no {MANIFEST}; `sketchfuse compile` makes one")
            text = (folder / MANIFEST).read_bytes()
            manifest = parse_manifest(text, str(folder))
            library_path = folder / manifest["library"]["file"]
            library = library_path.read_bytes()
            weights = _map(folder / manifest["weights"]["file"]) if manifest["weights"]["file"] else b""
    except OSError as error:
        raise PackageError(
            f"cannot read {error.filename or folder}: {error.strerror}; copy the whole package"
        ) from None
    if hashlib.sha256(library).hexdigest() != manifest["library"]["sha256"]:
        raise PackageError(f"{library_path} is damaged or belongs to another package; compile the model again")
    return Contents(str(folder), manifest["id"], text, manifest, library, b"", weights)


@contextlib.contextmanager
def locked(folder: Path, mode: int) -> Iterator[None]:
    """Keep readers of a package and its writer apart, where the file system has locks."""
    while True:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, mode)
            # While we waited, the writer may have put another folder in its place.
            if os.path.samestat(os.fstat(descriptor), folder.stat()):
                yield
                return
        finally:
            # Closing would not unlock it if another thread has forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _map(path: Path) -> bytes | mmap.mmap:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise PackageError(f"{path}: the weights are truncated; copy the whole package")
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def write_blob(contents: Contents) -> bytes:
    sections = (contents.id.encode(), contents.manifest_text, contents.library, contents.binaries)
    digest = hashlib.sha256(b"".join(sections)).digest()
    header = _HEADER.pack(_MAGIC, FORMAT, digest, *map(len, sections), len(contents.weights))
    return b"".join((header, *sections, contents.weights))


def read_blob(blob: Bytes) -> Contents:
    # The library uses weights in place if they happen to be aligned, so copy anything that could change.
    view = memoryview(bytes(blob))
    if view[: len(_MAGIC)] != _MAGIC:
        raise PackageError("these bytes are not a sketchfuse blob; pass what cache_blob() returned")
    if len(view) < _HEADER.size:
        raise PackageError(f"the blob is truncated; {_REMEDY}")
    _, version, digest, *sizes = _HEADER.unpack_from(view)
    check_format(version, "the blob is stale: it")
    expected = _HEADER.size + sum(sizes)
    if len(view) != expected:
        problem = "truncated" if len(view) < expected else "damaged"
        raise PackageError(f"the blob is {problem}: it has {len(view)} bytes, not {expected}; {_REMEDY}")
    # The library checks the weights, and much faster.
    if hashlib.sha256(view[_HEADER.size : expected - sizes[-1]]).digest() != digest:
        raise PackageError(f"the blob is damaged: its checksum does not match; {_REMEDY}")
    starts = accumulate(sizes, initial=_HEADER.size)
    identifier, text, library, binaries, weights = (view[start:end] for start, end in pairwise(starts))
    return Contents(
        place="the blob",
        id=str(identifier, "utf-8"),
        manifest_text=bytes(text),
        manifest=parse_manifest(bytes(text), "the blob"),
        library=bytes(library),
        binaries=bytes(binaries),
        weights=weights,
    )


def cache_blob(folder: str | os.PathLike[str], id: str | None = None) -> bytes:
    """A package as bytes that `load` opens. The id defaults to a digest of the package."""
    contents = read_folder(Path(folder))
    return write_blob(contents if id is None else contents._replace(id=id))


def blob_id(blob: Bytes) -> str:
    return read_blob(blob).id
