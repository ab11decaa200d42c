"""Every family of OpenCL schedule, against the interpreter: on the machine's device, and under Oclgrind."""

import shutil

import numpy as np
import pytest
from kernels import assert_close
from opencl_cases import CASES, simulate
from tensor_core_cases import CASES as TENSOR_CORE_CASES

from sketchfuse.codegen.opencl import TEMPLATES
from sketchfuse.runtime import load


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("opencl")

    def folder_of(name):
        if not (root / name).exists():
            (root / name).mkdir()
            CASES[name].write(root / name)
        return root / name

    return folder_of


def arrays(folder, kind, number):
    with np.load(folder / f"{kind}{number}.npz") as file:
        return dict(file)


def test_every_template_has_a_case():
    cases = (*CASES.values(), *TENSOR_CORE_CASES.values())
    assert {type(case.schedule) for case in cases if case.schedule} == set(TEMPLATES)


@pytest.mark.parametrize("name", CASES)
def test_matches_the_interpreter(opencl, built, name):
    folder, case = built(name), CASES[name]
    with load(folder / "package", cache=False) as model:
        for number in range(len(case.sizes)):
            outputs = model.run(arrays(folder, "inputs", number))
            assert_close(outputs, arrays(folder, "expected", number), case.tolerance)


def test_oclgrind_finds_no_race_or_bad_access(built):
    if shutil.which("oclgrind") is None:
        pytest.skip("no Oclgrind; install it with `apt-get install oclgrind`")
    simulate([built(name) for name in CASES])
    for name, case in CASES.items():
        for number in range(len(case.sizes)):
            simulated, expected = (arrays(built(name), kind, number) for kind in ("simulated", "expected"))
            assert_close(simulated, expected, case.tolerance)
