"""Text and sizes as C spells them."""

import re
from collections.abc import Sequence

from sketchfuse.ir import index
from sketchfuse.ir.index import Dimension, Symbol


def c_string(text: str) -> str:
    """A literal that is safe for any text: all but plain ASCII is escaped, as is `?`, which starts trigraphs."""
    content = text.encode(errors="replace")
    return '"' + re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], content).decode() + '"'


def c_size(size: Dimension, symbols: Sequence[Symbol]) -> str:
    """In terms of an array `sizes`, which holds the values of these symbols."""
    return index.render(size, lambda symbol: f"sizes[{symbols.index(symbol)}]", "floor_divide", "least")
