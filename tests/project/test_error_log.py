"""The test run's own rule: an error that any process logs fails the test, unless it is marked."""

import re
import shutil
import sys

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


def test_unexpected_errors_fail_their_test_and_no_other(launch):
    shutil.copy(TESTS / "conftest.py", launch.folder)
    words = "-m", "pytest", "-qrEs", "--zeromq-only", launch.write(CASES)
    output = launch.command(sys.executable, *words, env={"TEST_ERROR_LOG": None}).finish(1)
    failed = re.findall(r"^ERROR \S+::(\w+)", output, re.MULTILINE)
    assert failed == ["test_here", "test_in_a_worker", "test_in_a_script", "test_wrongly_marked"]
    assert "1 skipped" in output
