"""Writes the user's files whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sketchfuse.ir.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft, which takes the place of `path` if the block succeeds."""
    try:
        if path.exists() and not path.is_file():
            yield path  # A pipe or a device, such as /dev/stdout, must stay what it is.
            return
        destination = path.resolve()
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".sketchfuse-") as folder:
            draft = Path(folder, "draft")
            yield draft
            draft.replace(destination)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
