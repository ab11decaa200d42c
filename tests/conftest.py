"""What every test shares: the cache, the targets, release 1's files and Hypothesis's settings."""

import collections
import ctypes
import functools
import os

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.checkouts import RELEASE_ONE, extract, has_revision

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.register_profile("explore", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any test that would be skipped")
    parser.addoption("--explore-minutes", type=float, help="also try fresh random graphs for this long")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--explore-minutes"):
        items[:] = [item for item in items if "explore_minutes" not in item.fixturenames]


@pytest.fixture
def explore_minutes(request):
    return request.config.getoption("--explore-minutes")


def pytest_configure(config):
    # Apart from the user's cache, but common to all workers and subprocesses, so the C runtime is compiled once.
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / "build" / "test-cache")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"--no-skips: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


def pytest_terminal_summary(terminalreporter):
    """One line for each reason. Pytest's own summary has one for each test function."""
    reasons = collections.Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    reasons.update(f"Skipped: {report.wasxfail}" for report in terminalreporter.stats.get("xfailed", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{reason} ({count} tests)")


@functools.cache
def _has_opencl_platform():
    try:
        library = ctypes.CDLL("libOpenCL.so.1")
    except OSError:
        return False
    count = ctypes.c_uint()
    return library.clGetPlatformIDs(0, None, ctypes.byref(count)) == 0 and count.value > 0


@pytest.fixture(scope="session")
def opencl():
    """Skips the test where OpenCL cannot run."""
    if not _has_opencl_platform():
        pytest.skip("no OpenCL platform; install your GPU's driver, or PoCL with `apt-get install pocl-opencl-icd`")


@pytest.fixture(scope="session", params=["cpu", "opencl"])
def target(request):
    if request.param == "opencl":
        request.getfixturevalue("opencl")
    return request.param


@pytest.fixture(scope="session")
def release_one(tmp_path_factory):
    """The repository as it was at release 1."""
    if not has_revision(RELEASE_ONE):
        pytest.xfail("no git, or no history; test_formats.py pins the formats without it")
    folder = tmp_path_factory.mktemp("release_one")
    extract(RELEASE_ONE, folder)
    return folder


@pytest.fixture(params=["today", "release 1"])
def manual(request):
    """A folder with a README, docs/ and examples/. What release 1's showed must work for ever."""
    return request.config.rootpath if request.param == "today" else request.getfixturevalue("release_one")
