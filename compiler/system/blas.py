"""Keeps NumPy's matrix products to one thread, in a child that shares the cores with others."""

import ctypes
import importlib

_SETTERS = ("scipy_openblas_set_num_threads64_", "openblas_set_num_threads64_", "openblas_set_num_threads")
"""As NumPy's wheels and other builds of OpenBLAS spell it."""


def use_one_blas_thread() -> None:
    """OpenBLAS's threads spin between products, and wait long for one that has no core. Another BLAS is left alone."""
    # A symbol is also looked up in the libraries that this one needs.
    numpy = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    for name in _SETTERS:
        if setter := getattr(numpy, name, None):
            setter(1)
            return
