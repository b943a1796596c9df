import os
import signal
from pathlib import Path

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test is skipped if the package asks for an extra that is not installed."""
    try:
        return (yield)
    except ImportError as error:
        if str(error).startswith("This needs "):
            pytest.skip(str(error))
        raise


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets, which is not part of the repository."""
    if "DTENSOR_TEST_DATA" not in os.environ:
        pytest.skip("DTENSOR_TEST_DATA is not set")
    return Path(os.environ["DTENSOR_TEST_DATA"])


@pytest.fixture(scope="session")
def _cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        yield cluster


@pytest.fixture
def on_cluster(_cluster):
    """`with on_cluster():` makes two worker processes the active scheduler."""
    from distributed import Client

    return lambda: Client(_cluster)


@pytest.fixture(autouse=True)
def _nothing_kept(request, monkeypatch):
    """Modules that import `Counted` judge a method by its passes, which kept data would hide."""
    if hasattr(request.module, "Counted"):
        monkeypatch.setattr("dtensor.blocked.keeping.capacity", lambda *_: 0)


@pytest.fixture
def ctrl_c():
    """SIGINT raises KeyboardInterrupt, which it does not in a shell's background job."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
