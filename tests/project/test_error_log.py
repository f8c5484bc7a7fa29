"""The test run's own rule: an error that any process logs fails the test, unless it is marked."""

import re
import shutil
import sys

import pytest
from support import TESTS

CASES = """
    import logging
    import pytest
    import rpcfast as rpc

    error = logging.getLogger("rpcfast").error

    def test_here():
        error("here")

    def test_in_a_worker(cluster):
        rpc.rpc_sync(cluster()[0], eval, ("__import__('logging').getLogger('rpcfast').error('x')",))

    def test_in_a_script(launch):
        launch.script("import logging; logging.getLogger('rpcfast').error('x')").finish()

    @pytest.mark.logs_errors("another")
    def test_wrongly_marked():
        error("this")

    @pytest.mark.logs_errors("another", "th.s")
    def test_marked():
        error("this")

    @pytest.mark.needs_shared_memory
    def test_skipped():
        error("never")
"""


@pytest.fixture(scope="module")
def output(launch_once):
    shutil.copy(TESTS / "conftest.py", launch_once.folder)
    words = "-m", "pytest", "-v", "--zeromq-only", launch_once.write(CASES)
    return launch_once.command(sys.executable, *words, env={"TEST_ERROR_LOG": None}).finish(1)


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("here", "ERROR"),
        ("in_a_worker", "ERROR"),
        ("in_a_script", "ERROR"),
        ("wrongly_marked", "ERROR"),
        ("marked", "PASSED"),
        ("skipped", "SKIPPED"),
    ],
)
def test_unexpected_errors_fail_their_test_and_no_other(output, name, outcome):
    assert re.findall(rf"::test_{name} ([A-Z]+)", output)[-1] == outcome
