"""Compiled kernels against ONNX Runtime and float64, on random ONNX graphs.

For a long run: pytest tests/compiler/test_random_graphs.py -n 2 -rP -k fresh --explore-minutes 120
To see one case again: check_cases([make_case(SEED)], **OPTIONS)
"""

import itertools
import random
import time

import pytest
from random_graphs import check_cases, make_case

CASES_IN_A_MODEL = 16

CPU = [
    {},
    {"fusion": "most"},
    {"fusion": "none"},
    {"fusion": "acl"},
    {"arch": "x86-64-v2", "pack_at_load": True},
    {"precision": "bf16"},
]
OPENCL = [
    {"target": "opencl"},
    {"target": "opencl", "fusion": "most"},
    {"target": "opencl", "device_profile": "cpu", "fusion": "acl"},
    {"target": "opencl", "precision": "f16"},
]


def has_quantised_weights(case):
    return any(node.op_type in ("DequantizeLinear", "MatMulNBits") for node in case.nodes)


def check_seeds(first, options):
    cases = map(make_case, itertools.count(first))
    if options.get("precision") == "bf16":
        # It rounds what meets quantised weights to 8 bits, which the oracle does not model.
        cases = (case for case in cases if not has_quantised_weights(case))
    check_cases(list(itertools.islice(cases, CASES_IN_A_MODEL)), **options)


def test_seeded_graphs_by_default():
    check_seeds(0, {})


@pytest.mark.long
@pytest.mark.parametrize(("batch", "options"), list(enumerate([*CPU, *OPENCL], 1)), ids=str)
def test_seeded_graphs(request, batch, options):
    if options.get("target") == "opencl":
        request.getfixturevalue("opencl")
    check_seeds(batch * CASES_IN_A_MODEL, options)


def test_fresh_graphs(explore_minutes, target):
    choices = CPU[:2] * 2 + CPU if target == "cpu" else OPENCL[:2] + OPENCL
    deadline, models = time.monotonic() + 60 * explore_minutes, 0
    while time.monotonic() < deadline:
        check_seeds(random.randrange(1 << 32), random.choice(choices))
        models += 1
    print(f"{models * CASES_IN_A_MODEL} graphs agreed on {target}")
