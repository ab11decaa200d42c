"""The user's cache folder, its checked entries, and keeping a part of it bounded."""

import contextlib
import hashlib
import os
from pathlib import Path

_SEAL_BYTES = hashlib.sha256().digest_size


def cache_folder(part: str) -> Path | None:
    """`$XDG_CACHE_HOME/sketchfuse/PART`, created if need be; None where it cannot be written."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sketchfuse", part).absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def read_entry(path: Path) -> bytes | None:
    """An entry starts with its seal, which shows up damage and a write that is still going on."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    seal, content = stored[:_SEAL_BYTES], stored[_SEAL_BYTES:]
    if _seal(path, content) != seal:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write_entry(path: Path, content: bytes) -> None:
    """Where the disk is full or read-only, the entry is only missed later."""
    with contextlib.suppress(OSError):
        path.write_bytes(_seal(path, content) + content)


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(path.name) + content).digest()


def trim(folder: Path, most_bytes: int, most_files: int) -> None:
    """Delete the files that were modified longest ago until the rest fit. Other processes may be doing the same."""
    files = []
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(files, reverse=True)):
        total += size
        if total > most_bytes or count >= most_files:
            with contextlib.suppress(OSError):
                path.unlink()
