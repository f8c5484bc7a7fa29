import contextlib
import gc
import os
import re
import signal
import tempfile

import error_log
import pytest
from hypothesis import HealthCheck, settings
from support import STARTUP, Launcher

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
_INHERITED = ("RPCFAST_", "SLURM_", "OMPI_", "PMI", "MASTER_", "RANK", "WORLD_SIZE", "JOB_COMPL")
for _name in [name for name in os.environ if name.startswith(_INHERITED)]:
    del os.environ[_name]
os.environ.update(RPCFAST_SECRET=os.urandom(16).hex(), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
# A shell starts background jobs with Ctrl-C ignored, and our processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the randomized tests at length")
    parser.addoption("--zeromq-only", action="store_true", help="run without shared memory")


_ERRORS = pytest.StashKey()


def pytest_configure(config):
    descriptor, path = tempfile.mkstemp(prefix="logged-errors-")
    os.close(descriptor)
    config.add_cleanup(lambda: os.unlink(path))
    config.stash[_ERRORS] = error_log.Reader(path)
    os.environ[error_log.VARIABLE] = path
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(STARTUP), *inherited])
    error_log.install()


def pytest_runtest_setup(item):
    if item.config.getoption("--zeromq-only") and item.get_closest_marker("needs_shared_memory"):
        pytest.skip("needs shared memory")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Fail a test in which any process logged an error that no `logs_errors` mark allows."""
    allowed = [pattern for mark in item.iter_markers("logs_errors") for pattern in mark.args]
    try:
        result = yield
    finally:
        if allowed:
            gc.collect()  # a failed future logs when it is freed, which must not be in a later test
        errors = item.config.stash[_ERRORS].new_errors()
    unexpected = [text for text in errors if not any(re.search(each, text) for each in allowed)]
    if unexpected:
        advice = "If they are expected, mark the test with @pytest.mark.logs_errors(pattern)."
        pytest.fail("\n".join(["Errors were logged.", *unexpected[:10], advice]), pytrace=False)
    return result


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session")
def base_options(request):
    """Keywords for the `Options` of a test that starts a LocalCluster by itself."""
    return {"shared_memory_bytes": 0} if request.config.getoption("--zeromq-only") else {}


@pytest.fixture
def cluster(base_options):
    """`cluster(n, **options)` starts a LocalCluster for this test, and returns its workers."""
    with contextlib.ExitStack() as stack:

        def start(n=1, **options):
            local = rpc.LocalCluster(n, rpc.Options(**{**base_options, **options}))
            workers = local.__enter__()
            # As if on an error, so that a test may leave handlers running and workers frozen.
            stack.callback(local.__exit__, Exception, Exception(), None)
            return workers

        yield start


@pytest.fixture(scope="module")
def workers(base_options):
    """Two workers shared by a module's tests, which then cannot use `cluster`."""
    with rpc.LocalCluster(2, rpc.Options(**base_options)) as started:
        yield started


@pytest.fixture(scope="module")
def url(base_options, tmp_path_factory):
    """Like `workers`, but gives the address at which a monitor finds their group."""
    address = f"file://{tmp_path_factory.mktemp('group')}/group"
    found = {"init_method": address, "secret": os.environ["RPCFAST_SECRET"]}
    with rpc.LocalCluster(2, rpc.Options(bind_address="127.0.0.1", **found, **base_options)):
        yield address


def _launching(request, folder):
    zeromq_only = request.config.getoption("--zeromq-only")
    launcher = Launcher(folder, {"RPCFAST_TRANSPORT": "tcp"} if zeromq_only else {})
    yield launcher
    for process in launcher.processes:
        process.close()


@pytest.fixture
def launch(request, tmp_path):
    yield from _launching(request, tmp_path)


@pytest.fixture(scope="module")
def launch_once(request, tmp_path_factory):
    """`launch` for a fixture that runs something once for several tests."""
    yield from _launching(request, tmp_path_factory.mktemp("launched"))
