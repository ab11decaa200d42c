"""Where a CPU reports each instruction set that compiled loops can use, by LLVM's name for it."""

from collections.abc import Iterator
from typing import NamedTuple

from . import Target
from .cpu import CpuTarget

_EAX, _EBX, _ECX, _EDX = range(4)
_HWCAP, _HWCAP2 = range(2)
# The registers that the operating system must save, as bits of XCR0.
_YMM, _ZMM, _EXTENDED = 0x6, 0xE6, 0x80000


class Feature(NamedTuple):
    """`Feature` of runtime/c/tables.h."""

    name: str
    leaf: int
    subleaf: int
    word: int
    bit: int
    saved_state: int


def _word(leaf: int, subleaf: int, word: int, saved_state: int, bits: dict[str, int]) -> Iterator[Feature]:
    return (Feature(name, leaf, subleaf, word, bit, saved_state) for name, bit in bits.items())


# The most telling come first, since an error names the first that is missing.
_FEATURES = {
    "x86_64": (
        *_word(7, 0, _EBX, _YMM, {"avx2": 5}),
        *_word(7, 0, _EBX, _ZMM, {"avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28}),
        *_word(7, 0, _EBX, _ZMM, {"avx512bw": 30, "avx512vl": 31}),
        *_word(7, 0, _ECX, _ZMM, {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11, "avx512bitalg": 12}),
        *_word(7, 0, _ECX, _ZMM, {"avx512vpopcntdq": 14}),
        *_word(7, 0, _EDX, _ZMM, {"avx512fp16": 23}),
        *_word(7, 1, _EAX, _ZMM, {"avx512bf16": 5}),
        *_word(7, 1, _EAX, _YMM, {"avxvnni": 4, "avxifma": 23}),
        *_word(7, 1, _EDX, _YMM, {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10}),
        *_word(7, 1, _EDX, _EXTENDED, {"egpr": 21}),
        *_word(1, 0, _ECX, _YMM, {"fma": 12, "avx": 28, "f16c": 29}),
        *_word(1, 0, _ECX, 0, {"sse4.2": 20, "sse4.1": 19, "ssse3": 9, "sse3": 0, "movbe": 22, "popcnt": 23}),
        *_word(7, 0, _EBX, 0, {"bmi": 3, "bmi2": 8, "adx": 19}),
        *_word(7, 0, _ECX, 0, {"gfni": 8}),
        *_word(0x80000001, 0, _ECX, 0, {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21}),
    ),
    "aarch64": (
        *_word(0, 0, _HWCAP, 0, {"neon": 1, "lse": 8, "fullfp16": 10, "rdm": 12, "complxnum": 14}),
        *_word(0, 0, _HWCAP, 0, {"dotprod": 20, "sve": 22, "fp16fml": 23}),
        *_word(0, 0, _HWCAP2, 0, {"sve2": 1, "i8mm": 13, "bf16": 14}),
    ),
}


def checked_features(architecture: str) -> set[str]:
    """Leaves out sets that loops gain little from, such as those for cryptography, which virtual machines may hide."""
    return {feature.name for feature in _FEATURES[architecture]}


def required_features(target: Target) -> list[Feature]:
    if not isinstance(target, CpuTarget):
        return []
    return [feature for feature in _FEATURES[target.architecture] if feature.name in target.features]
