"""The files in which users keep arrays: inputs, outputs and weights."""

import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.types import Array, DType

_DAMAGE = (
    ValueError, TypeError, EOFError, RuntimeError,
    zipfile.BadZipFile, zlib.error, tokenize.TokenError, safetensors.SafetensorError,
)  # fmt: skip
_NPY_MAGIC, _ZIP_MAGIC, _LFS_POINTER = b"\x93NUMPY", b"PK", b"version https://git"
_LONGEST_MEMBER_NAME = 0xFFFF


class StoredArrays(Mapping[str, Array]):
    """A file's arrays by name. Each is read when it is asked for, so an unused one may be of any type and size."""

    def __init__(self, path: Path, readers: Mapping[str, Callable[[], Array]]) -> None:
        self._path, self._readers = path, readers

    def __getitem__(self, name: str) -> Array:
        read = self._readers[name]
        with _reading(self._path):
            return read()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def read_numpy(path: Path) -> Array | StoredArrays:
    """The array of a `.npy` file or the arrays of a `.npz` file, whatever the file is called."""
    with _reading(path):
        start = _first_bytes(path)
        if start.startswith(_NPY_MAGIC):
            with path.open("rb") as file:
                return _numbers(np.lib.format.read_array(file), str(path))
        if not start.startswith(_ZIP_MAGIC):
            raise UserError(f"{path} is not a .npy or .npz file; write one with numpy.save or numpy.savez")
        # Not numpy.load: asked for "x.npy", it gives the member of that name, which holds the array "x".
        archive = zipfile.ZipFile(path)
        readers: dict[str, Callable[[], Array]] = {}
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in readers:
                raise UserError(f"{path} holds two arrays called {name!r}")
            readers[name] = partial(_read_member, archive, member)
        return StoredArrays(path, readers)


def read_safetensors(path: Path) -> StoredArrays:
    with _reading(path):
        _first_bytes(path)
        file = safetensors.safe_open(path, "numpy")

    def read(name: str) -> Array:
        dtype = file.get_slice(name).get_dtype().lower()
        if dtype not in tuple(DType):
            raise UserError(f"{name!r} in {path} holds elements of type {dtype}; store it as one of {', '.join(DType)}")
        return np.asarray(file.get_tensor(name))

    names = file.keys()
    return StoredArrays(path, {name: partial(read, name) for name in names})


def write_npz(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    # Not numpy.savez: it takes names as keywords, so it cannot save an array called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(_member_name(name, arrays), "w", force_zip64=True) as member:
                np.save(member, array)


def _member_name(name: str, arrays: Mapping[str, Array]) -> str:
    member = f"{name}.npy"
    if "\0" in member or len(member.encode()) > _LONGEST_MEMBER_NAME:
        raise UserError(f"a .npz file cannot hold an array called {name!r:.60}; rename it in the model")
    if member not in arrays:
        return member
    # numpy.load prefers a member's own name, so the suffix would hide the array that is called `member`.
    if name and not name.endswith(".npy"):
        return name
    warnings.warn(f"numpy.load will give {name!r} for {member!r}; ask it for {f'{member}.npy'!r}", stacklevel=2)
    return member


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """What the libraries raise while the block reads the file becomes a message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except MemoryError as error:
        raise UserError(f"{path} is damaged, or needs more memory than there is: {error}") from error
    except _DAMAGE as error:
        raise UserError(f"{path} is damaged, or holds more than plain arrays: {error}") from error


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise UserError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    return start


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as file:
        if file.read(len(_NPY_MAGIC)) != _NPY_MAGIC:
            raise UserError(
                f"{archive.filename} is an archive of something else, such as PyTorch's; write one with numpy.savez"
            )
        file.seek(0)
        return _numbers(np.lib.format.read_array(file), f"{member.filename!r} in {archive.filename}")


def _numbers(array: Array, place: str) -> Array:
    if array.dtype == np.dtype("V2"):
        return array.view(DType.BF16.numpy)  # As NumPy saves it.
    if array.dtype.kind not in "fiub":
        raise UserError(f"{place} holds elements of type {array.dtype}, not real numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
