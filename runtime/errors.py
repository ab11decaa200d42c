"""The one way in which loading or running a package fails."""

from collections.abc import Callable, Collection, Iterable

_MOST_LISTED_NAMES = 4


class PackageError(Exception):
    """The package, the inputs or the machine is at fault. The message names the cause and the remedy."""


def listed(names: Collection[object], show: Callable[[object], str] = repr) -> str:
    """A few of the names, so that a model with sixty inputs still gets a short message."""
    shown = ", ".join(map(show, list(names)[:_MOST_LISTED_NAMES]))
    return f"{shown} and {len(names) - _MOST_LISTED_NAMES} more" if len(names) > _MOST_LISTED_NAMES else shown


def shape_text(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"
