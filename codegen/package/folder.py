"""Puts a package in place all at once, over nothing but an earlier package."""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sketchfuse.ir.errors import UserError
from sketchfuse.runtime.contents import locked
from sketchfuse.runtime.manifest import GENERATOR, MANIFEST

_STAGING = ".sketchfuse-"
_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def check_destination(folder: str | os.PathLike[str]) -> None:
    """Refuse a place where no package can go. Callers may ask before they spend time compiling."""
    path = Path(folder)
    try:
        if path.is_dir():
            # A folder with only the likes of .gitkeep counts as empty.
            if any(not name.startswith(".") for name in _entries(path)) and not _package_files(path):
                raise UserError(f"{path} holds files that are not a package; choose a new or empty folder")
        elif path.exists():
            raise UserError(f"{path} is a file, but a package is a folder; choose another name")
    except OSError as error:
        raise _unwritable(path, error) from None


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yields a folder for the package's files and one for scratch. On success the first takes `folder`'s place."""
    check_destination(folder)
    try:
        destination = folder.resolve()
        destination.parent.mkdir(parents=True, exist_ok=True)
        # Renaming needs one file system, and the parent of a mounted folder is on another.
        is_beside = not destination.exists() or (
            os.access(destination.parent, os.W_OK) and not os.path.ismount(destination)
        )
        place = destination.parent if is_beside else destination
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=place) as work:
            package = Path(work, "package")
            package.mkdir()
            yield package, Path(work)
            _install(package, destination)
    except OSError as error:
        raise _unwritable(folder, error) from None


def _unwritable(folder: Path, error: OSError) -> Exception:
    if folder.parent.name.startswith(_STAGING):
        return error  # One staging within another, which knows the name that the user gave.
    return UserError(f"cannot write the package to {folder}: {error.strerror or error}; choose another folder")


def _entries(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not path.name.startswith(_STAGING)}


def _package_files(folder: Path) -> set[str]:
    """The names that belong to the package in this folder, if there is one."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return {MANIFEST, *manifest["files"]} if manifest["generator"] == GENERATOR else set()
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return set()


def _install(package: Path, destination: Path) -> None:
    if not destination.exists():
        # This fails if another process gets there first.
        with contextlib.suppress(OSError):
            package.rename(destination)
            return
    with locked(destination, fcntl.LOCK_EX):
        present, new = _entries(destination), _entries(package)
        earlier = present & _package_files(destination)
        if clashes := sorted(new & (present - earlier)):
            raise UserError(f"{destination / clashes[0]} is not part of a package; move it, or choose another folder")
        if present == earlier and not destination.samefile(os.curdir) and _exchange(package, destination):
            return
        # The folder itself must stay. Loaders wait for the lock, and refuse a mixture should we be killed here.
        for name in sorted(new, key=lambda name: name == MANIFEST):  # The manifest goes last.
            shutil.move(package / name, destination / name)
        for name in earlier - new:
            (destination / name).unlink()


def _exchange(package: Path, destination: Path) -> bool:
    """Swap two folders in one step, if the system can."""
    shutil.copymode(destination, package)
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_CURRENT_FOLDER, bytes(package), _CURRENT_FOLDER, bytes(destination), _RENAME_EXCHANGE)
    return swap is not None and swap(*arguments) == 0
