import contextlib
import logging
import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from support import Launcher

import rpcfast as rpc

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests use neither the user's secret file nor the launcher that they may be running under.
_INHERITED = ("RPCFAST_", "SLURM_", "OMPI_", "MASTER_", "RANK", "WORLD_SIZE", "JOB_COMPLETION")
for _name in [name for name in os.environ if name.startswith(_INHERITED)]:
    del os.environ[_name]
os.environ.update(RPCFAST_SECRET=os.urandom(16).hex(), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
# A shell starts background jobs with Ctrl-C ignored, and our processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the randomized tests at length")


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(autouse=True)
def no_internal_errors(caplog):
    yield
    logged = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    internal = ("Internal error", "A task of the thread pool")
    assert not [record for record in logged if record.getMessage().startswith(internal)]


@pytest.fixture
def cluster():
    """`cluster(n, **options)` starts a LocalCluster for this test, and returns its workers."""
    with contextlib.ExitStack() as stack:

        def start(n=1, **options):
            local = rpc.LocalCluster(n, rpc.Options(**options))
            workers = local.__enter__()
            # As if on an error, so that a test may leave handlers running and workers frozen.
            stack.callback(local.__exit__, Exception, Exception(), None)
            return workers

        yield start


@pytest.fixture(scope="module")
def workers():
    """Two workers shared by a module's tests, which then cannot use `cluster`."""
    with rpc.LocalCluster(2) as started:
        yield started


@pytest.fixture
def launch(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    for process in launcher.processes:
        process.close()
