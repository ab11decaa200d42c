"""Packs auxiliary tensors into one arena. Two share memory only if no kernel runs while both are alive."""

from bisect import insort
from collections.abc import Sequence

from sketchfuse.ir.index import round_up

from ..program import ALIGNMENT, Space
from ..view import Storage


def plan_arena(uses: Sequence[Sequence[Storage]]) -> tuple[dict[Storage, int], int]:
    """Offsets and the total size, given what each kernel touches, in running order.

    The lowest gap that fits is taken, which keeps reusing memory that is still in the cache.
    """
    last_use = {storage: time for time, storages in enumerate(uses) for storage in storages}
    offsets: dict[Storage, int] = {}
    alive: list[Storage] = []
    total = 0
    for time, storages in enumerate(uses):
        for storage in sorted(storages, key=_size, reverse=True):
            if storage.space is Space.ARENA and storage not in offsets:
                start = 0
                for other in alive:
                    if start + _size(storage) <= offsets[other]:
                        break
                    start = offsets[other] + _size(other)
                offsets[storage] = start
                insort(alive, storage, key=offsets.__getitem__)
                total = max(total, start + _size(storage))
        alive = [storage for storage in alive if last_use[storage] > time]
    return offsets, total


def _size(storage: Storage) -> int:
    return round_up(storage.bytes, ALIGNMENT)
