"""Operators that are defined by what they decompose into."""

from .activations import *  # noqa: F403
from .conv_transpose import *  # noqa: F403
from .einsum import *  # noqa: F403
from .layers import *  # noqa: F403
from .nonlinearities import *  # noqa: F403
from .normalisations import *  # noqa: F403
from .pixel_shuffles import *  # noqa: F403
from .pooling import *  # noqa: F403
from .quantised import *  # noqa: F403
from .rearranging import *  # noqa: F403
from .resize import *  # noqa: F403
from .statistics import *  # noqa: F403
