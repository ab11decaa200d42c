"""The primitives. Fusion and code generation know only these."""

from .affine import *  # noqa: F403
from .conditional_reads import *  # noqa: F403
from .contractions import *  # noqa: F403
from .elementwise import *  # noqa: F403
from .generators import *  # noqa: F403
from .index_maps import *  # noqa: F403
from .quantised import *  # noqa: F403
from .reductions import *  # noqa: F403
from .serial import *  # noqa: F403
