"""CPUs: their configs and prices, their micro-kernels, and the lowering of tile programs."""

from ..schedule import Schedule
from .map import Pointwise, Scan
from .pipeline import Pipeline
from .product import Direct
from .reduce import Rows
from .stencil import SlidingWindow
from .thin import Thin
from .winograd import Winograd

TEMPLATES: tuple[type[Schedule], ...] = (Pointwise, Scan, Rows, SlidingWindow, Direct, Winograd, Pipeline, Thin)
