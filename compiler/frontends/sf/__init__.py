"""The `.sf` text language, which docs/language.md describes."""

from .library import Library
from .reader import parse_sf, read_sf
from .writer import write_sf

__all__ = ["Library", "parse_sf", "read_sf", "write_sf"]
