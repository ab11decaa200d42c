"""Random ONNX graphs, many to a model, held to ONNX Runtime and to float64."""

from .maker import Case, make_case
from .oracle import check_cases

__all__ = ["Case", "check_cases", "make_case"]
