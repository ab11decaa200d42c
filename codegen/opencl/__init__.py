"""OpenCL devices: their profiles, configs and prices, and the lowering of tile programs."""

from ..schedule import Schedule
from .map import Pointwise, Scan
from .pipeline import Pipeline
from .product import Direct, Tiled
from .reduce import Rows
from .stencil import SlidingWindow
from .thin import Thin
from .winograd import Winograd

TEMPLATES: tuple[type[Schedule], ...] = (Pointwise, Scan, Rows, SlidingWindow, Direct, Tiled, Winograd, Pipeline, Thin)
