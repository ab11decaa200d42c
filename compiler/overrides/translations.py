"""A plug-in's ONNX operators, as the ONNX reader takes them."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from sketchfuse.ir.arguments import checked
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.operator import Operator
from sketchfuse.ir.ops.composites.terms import Term

from ..frontends.onnx.call import Call
from ..frontends.onnx.vendor import VendorOperator
from ..frontends.tracing import applied


def vendor_operators(translations: Mapping[str, Callable[..., Any]]) -> list[VendorOperator]:
    """Each key is a domain and a name, as in `com.example.Swish`. Its value is an operator's class, or a function."""
    entries = ((key.rpartition("."), meaning) for key, meaning in translations.items())
    return [
        VendorOperator(domain, name, partial(_translate, meaning), inputs=None, attributes=None)
        for (domain, _, name), meaning in entries
    ]


def _translate(meaning: Callable[..., Any], call: Call) -> list[Term]:
    is_operator = isinstance(meaning, type) and issubclass(meaning, Operator)
    try:
        inspect.signature(meaning).bind(*(() if is_operator else call.values), **call.attributes)
    except TypeError as error:
        raise UserError(f"it does not fit the plug-in's {getattr(meaning, '__name__', meaning)}: {error}") from None
    if is_operator:
        results = call.builder.add_all(checked(meaning(**call.attributes)), *(term.value for term in call.operands))
    else:
        results = applied(call.builder, meaning, call.values, call.attributes)
    return [Term(call.builder, result) for result in results]
