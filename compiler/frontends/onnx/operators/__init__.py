"""The translation of each ONNX operator that is not expanded from its function body."""

from collections.abc import Mapping

from ..call import Translation
from ..vendor import VendorOperator
from . import (
    attention,
    decoders,
    elementwise,
    indexing,
    layers,
    microsoft,
    qlinear,
    quantised,
    quantised_blocks,
    randomness,
    recurrent,
    reductions,
    resizing,
    sampling,
    scattering,
    selecting,
    shapes,
    signals,
)

_MODULES = (
    attention,
    decoders,
    elementwise,
    indexing,
    layers,
    microsoft,
    qlinear,
    quantised,
    quantised_blocks,
    randomness,
    recurrent,
    reductions,
    resizing,
    sampling,
    scattering,
    selecting,
    shapes,
    signals,
)

TRANSLATIONS: Mapping[str, Translation] = {
    name: translation for module in _MODULES for name, translation in getattr(module, "TRANSLATIONS", {}).items()
}

VENDOR_OPERATORS: tuple[VendorOperator, ...] = tuple(
    operator for module in _MODULES for operator in getattr(module, "VENDOR_OPERATORS", ())
)
