"""The translation of each ONNX operator that is not expanded from its function body."""

from collections.abc import Mapping

from ..call import Translation
from ..vendor import VendorOperator
from . import attention, elementwise, indexing, layers, quantised, reductions, shapes

_MODULES = (attention, elementwise, indexing, layers, quantised, reductions, shapes)

TRANSLATIONS: Mapping[str, Translation] = {
    name: translation for module in _MODULES for name, translation in module.TRANSLATIONS.items()
}

VENDOR_OPERATORS: tuple[VendorOperator, ...] = tuple(
    operator for module in _MODULES for operator in getattr(module, "VENDOR_OPERATORS", ())
)
