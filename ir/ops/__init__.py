"""Every operator. Each module lists its own in `__all__`."""

from .components import *  # noqa: F403
from .composites import *  # noqa: F403
from .control import *  # noqa: F403
