"""The primitives. Fusion and code generation know only these."""

from .contractions import *  # noqa: F403
from .diagonals import *  # noqa: F403
from .elementwise import *  # noqa: F403
from .index_maps import *  # noqa: F403
from .reductions import *  # noqa: F403
