"""Tensors of other libraries, through a producer that is written here from dlpack.h."""

import ctypes
import gc
import struct

import ml_dtypes
import numpy as np
import pytest
from command_line import written
from kernels import model

from sketchfuse.compiler import compile
from sketchfuse.runtime import PackageError, load

HOST, CUDA = 1, 2
BFLOAT, BOOL, FLOAT8 = 4, 6, 10
NAMES = {False: b"dltensor", True: b"dltensor_versioned"}
VALUES = np.arange(-12, 12, dtype="f4").reshape(4, 6) / 4

new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Producer:
    """Hands out one description again and again, and counts how often it is given back."""

    def __init__(self, array, code, is_versioned=True, device=HOST):
        self.array, self.is_versioned, self.held = array, is_versioned, 0
        self.deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.release)
        self.axes = [np.int64(array.shape), np.int64(array.strides) // array.itemsize]
        kind = (code, 8 * array.itemsize, 1)
        axes = (numbers.ctypes.data for numbers in self.axes)
        tensor = struct.pack("P3iBBHPPQ", array.ctypes.data, device, 0, array.ndim, *kind, *axes, 0)
        owner = struct.pack("PP", 0, ctypes.cast(self.deleter, ctypes.c_void_p).value)
        content = struct.pack("II", 1, 0) + owner + bytes(8) + tensor if is_versioned else tensor + owner
        self.description = ctypes.create_string_buffer(content)

    def release(self, _description):
        self.held -= 1

    def __dlpack__(self, stream=None, **newer_options):
        if newer_options and not self.is_versioned:
            raise TypeError("unexpected keyword")
        self.held += 1
        is_versioned = newer_options.get("max_version") is not None
        return new_capsule(ctypes.addressof(self.description), NAMES[is_versioned], None)


@pytest.fixture(scope="module")
def masking(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("masking")
    source = written(folder / "m.sf", model("x: bf16[4, 6], keep: bool[4, 6]", "y = where(keep, x, -x)"))
    return load(compile(source, folder / "package", target=target))


def bits():
    return (VALUES.view("u4") >> 16).astype("u2")


@pytest.mark.parametrize("is_versioned", [False, True])
@pytest.mark.parametrize("lay_out", [np.ascontiguousarray, np.asfortranarray, lambda x: np.repeat(x, 2, 1)[:, ::2]])
def test_bfloat16_and_bool_in_any_layout(masking, is_versioned, lay_out):
    x, keep = Producer(lay_out(bits()), BFLOAT, is_versioned), Producer(lay_out(VALUES > 1), BOOL, is_versioned)
    for _ in range(2):
        y = masking.run({"x": x, "keep": keep})["y"]
        assert y.dtype == ml_dtypes.bfloat16
        np.testing.assert_array_equal(y.astype("f4"), np.where(VALUES > 1, VALUES, -VALUES))
    gc.collect()
    assert (x.held, keep.held) == (0, 0)


def test_device_arrays_take_producers(masking):
    if masking.device is not None:
        resident = masking.to_device(Producer(0 * bits(), BFLOAT))
        resident.write(Producer(bits(), BFLOAT))
        np.testing.assert_array_equal(resident.numpy().astype("f4"), VALUES)
    else:
        with pytest.raises(PackageError, match="runs on the CPU"):
            masking.to_device(Producer(bits(), BFLOAT))


def test_a_lazily_negated_tensor_keeps_its_sign(masking):
    x = Producer(bits() ^ 0x8000, BFLOAT)
    resolved = Producer(bits(), BFLOAT)
    x.resolve_neg = lambda: resolved
    np.testing.assert_array_equal(masking.run({"x": x, "keep": VALUES < 9})["y"].astype("f4"), VALUES)


class Trainable:
    def __dlpack__(self, **options):
        raise BufferError("it needs gradients; detach it")


def test_what_cannot_be_read_is_refused_with_the_reason(masking):
    for x, reason in (
        (Trainable(), "cannot be read as an array in host memory: it needs gradients; detach it"),
        (Producer(bits(), BFLOAT, device=CUDA), "cannot be read.*device"),
        (Producer(np.zeros((4, 6), "u1"), FLOAT8), "cannot be read.*dtype"),
        (bits(), "is uint16, but the package takes bfloat16"),
    ):
        with pytest.raises(PackageError, match=f"input 'x' {reason}"):
            masking.run({"x": x, "keep": VALUES > 1})
