from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# It would draw on the literals of whichever modules are loaded, so examples would depend on the tests' order.
providers._get_local_constants = lambda: providers._local_constants

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.cluster_fixtures", "tests.support.garbage"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log lone surrogates, which a worker cannot send in its report."""
    report = yield
    report.sections = [
        (name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections
    ]
    return report


@pytest.fixture(scope="session")
def shared():
    """Third-party reference files, which are kept beside the checkout and not in it."""
    path = Path(__file__).parents[2] / "shared"
    if not (path / "upstream").is_dir():
        pytest.skip("the reference files in ../shared are absent")
    return path


@pytest.fixture(scope="module", params=["grpcio", "nghttp2"])
def transport(request):
    """What to give a `Picker` so that it runs on each transport in turn."""
    from epp.extproc.transport import nghttp2
    from epp.tools.testbed.fetch import tool

    env = {} if nghttp2.available() else {"EPP_NGHTTP2_LIBRARY": str(tool("libnghttp2"))}
    return SimpleNamespace(name=request.param, flags=[f"--transport={request.param}"], env=env)
