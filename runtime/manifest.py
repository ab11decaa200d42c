"""Reads `manifest.json`. docs/packages.md defines it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .errors import PackageError

FORMAT = 1
MANIFEST = "manifest.json"
GENERATOR = "sketchfuse"

Manifest: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Tensor:
    """An input or output of a package."""

    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    """An extent that varies between calls is text: a symbol, an expression, or choices such as `1|4|16`."""
    example_shape: tuple[int, ...]
    """Together, these are one set of shapes that the package takes."""


def parse_manifest(text: bytes, place: str) -> Manifest:
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PackageError(f"{place}: {MANIFEST} is damaged ({error}); compile the model again") from None
    if not isinstance(manifest, dict) or manifest.get("generator") != GENERATOR:
        raise PackageError(f"{place}: {MANIFEST} is not that of a sketchfuse package")
    check_format(manifest.get("format"), place)
    # Buffers are sized by the manifest, so an edited one would have kernels write out of bounds.
    if manifest.get("id") != digest(manifest):
        raise PackageError(f"{place}: {MANIFEST} is damaged or has been edited; compile the model again")
    return manifest


def digest(manifest: Manifest) -> str:
    """Identifies the whole package, since the manifest has the library's digest, and that the weights' checksum."""
    covered = {key: value for key, value in manifest.items() if key != "id"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def check_format(found: object, place: str) -> None:
    if found != FORMAT:
        raise PackageError(
            f"{place} has format {found}, but this runtime reads format {FORMAT}; "
            "upgrade sketchfuse, or compile the model again"
        )


def tensors(entries: list[dict[str, Any]]) -> dict[str, Tensor]:
    return {
        entry["name"]: Tensor(numpy_type(entry["dtype"]), tuple(entry["shape"]), tuple(entry["example_shape"]))
        for entry in entries
    }


def numpy_type(name: str) -> np.dtype[Any]:
    if name in ("bf16", "i4", "u4"):
        import ml_dtypes  # Slow to import, and seldom needed.

        found: np.dtype[Any] = np.dtype({"bf16": ml_dtypes.bfloat16, "i4": ml_dtypes.int4, "u4": ml_dtypes.uint4}[name])
        return found
    return np.dtype(name if name == "bool" else f"{name[0]}{int(name[1:]) // 8}")
