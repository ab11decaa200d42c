"""The user's cache folder, and keeping a part of it bounded."""

import contextlib
import os
from pathlib import Path


def cache_folder(part: str) -> Path | None:
    """`$XDG_CACHE_HOME/sketchfuse/PART`, created if need be; None where it cannot be written."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sketchfuse", part).absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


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
