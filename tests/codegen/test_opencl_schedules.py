"""Every family of OpenCL schedule, against the interpreter: on the machine's device, and under Oclgrind."""

import pytest
from opencl_cases import CASES, Built
from tensor_core_cases import CASES as TENSOR_CORE_CASES

from sketchfuse.codegen.opencl import TEMPLATES


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Built(CASES, tmp_path_factory.mktemp("opencl"))


def test_every_template_has_a_case():
    cases = (*CASES.values(), *TENSOR_CORE_CASES.values())
    assert {type(case.schedule) for case in cases if case.schedule} == set(TEMPLATES)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_matches_the_interpreter(opencl, built, name):
    built.check_on_device(name)


@pytest.mark.long
def test_oclgrind_finds_no_race_or_bad_access(built):
    built.check_under_oclgrind(CASES)
