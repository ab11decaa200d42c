"""Notices when a parameter that was packed has changed.

A tensor's version counter misses writes through `.data` and through NumPy. So each storage is marked copy-on-write,
with no second owner. Whoever then asks PyTorch for a pointer to write through clears the mark, at no cost.
"""

import hashlib
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sketchfuse.ir.types import Array

from .tensors import to_numpy

_is_marked, _address = torch._C._is_cow_tensor, torch._C._data_address
_stamp = operator.attrgetter("_sketchfuse_stamp")
"""A new object each time that a storage is marked, since another watch may mark it again after a write."""


def copy_of(tensor: Any) -> Array:
    """Reading the tensor itself through NumPy would count as a write."""
    return to_numpy(tensor.detach().clone(memory_format=torch.contiguous_format))


def watchable(tensors: Sequence[Any]) -> list[bool]:
    """Whether all writes to each go through PyTorch. They do not if NumPy shares its memory."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    if foreign := [storage for storage in storages if not storage.resizable()]:
        files = _privately_mapped_files()
        for storage in foreign:
            if not storage.resizable() and any(storage.data_ptr() in addresses for addresses in files):
                _move_into_memory(storage)
    return [storage.resizable() and not storage.is_shared() for storage in storages]


class Watch:
    def __init__(self, tensors: Sequence[Any]) -> None:
        self._digests = list(map(_digest, tensors))
        self._mark(tensors)

    def changed(self, tensors: Sequence[Any]) -> list[int]:
        """The positions of those whose values may differ from what they were at first."""
        if (
            all(map(_is_marked, tensors))
            and list(map(_address, tensors)) == self._addresses
            and list(map(_stamp, self._storages)) == self._stamps
        ):
            return []
        # Some of PyTorch's operators ask to write where they only read.
        changed = [
            position
            for position, (tensor, can_watch) in enumerate(zip(tensors, watchable(tensors), strict=True))
            if not can_watch or not (self._is_untouched(position, tensor) or _digest(tensor) == self._digests[position])
        ]
        if not changed:
            self._mark(tensors)
        return changed

    def _is_untouched(self, position: int, tensor: Any) -> bool:
        is_in_place = _is_marked(tensor) and _address(tensor) == self._addresses[position]
        return bool(is_in_place and _stamp(self._storages[position]) is self._stamps[position])

    def _mark(self, tensors: Sequence[Any]) -> None:
        # Holding the storages keeps their addresses from being used again.
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        for tensor, storage in zip(tensors, self._storages, strict=True):
            if not (_is_marked(tensor) and hasattr(storage, "_sketchfuse_stamp")):
                torch._lazy_clone(tensor.detach())
                storage._sketchfuse_stamp = object()
        self._addresses, self._stamps = list(map(_address, tensors)), list(map(_stamp, self._storages))


def _digest(tensor: Any) -> bytes:
    return hashlib.sha256(copy_of(tensor).reshape(-1).view("u1").data).digest()


def _privately_mapped_files() -> list[range]:
    mappings = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    spans = (span.split(b"-") for span, access, _, _, inode, *_ in mappings if access.endswith(b"p") and int(inode))
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _move_into_memory(storage: Any) -> None:
    """Checkpoints are loaded by mapping their files, and PyTorch can mark only the memory that it allocated."""
    other = storage.clone()
    storage._swap_data_ptr_(other)
    # Someone may still hold a pointer into the mapping.
    storage._sketchfuse_mapping = other
