"""A shutdown that takes long says which worker and which call it is waiting for."""

import re

import pytest
from groups import Member, form, local_url


def start(launch, elastic=False):
    members = [Member(launch), Member(launch)]
    for member in members:
        member("import rpcfast._cluster.tuning as t ;; t.WAIT_REPORT_SECONDS = 0.1 ;; 0")
    return form(members, local_url(), elastic)


@pytest.mark.parametrize("elastic", [False, True])
def test_it_names_the_call_again_and_again(launch, elastic):
    caller, callee = start(launch, elastic)
    caller("call = rpc.rpc_async('w1', support.wait_for_file, ('go',)) ;; 0")
    caller.begin("rpc.shutdown()")
    if not elastic:
        callee.begin("rpc.shutdown()")
    for _ in range(2):
        line = caller.process.expect("has waited")
        assert re.search(r"shutdown on 'w0' has waited \d+ s for .*wait_for_file on 'w1'", line)
    (launch.folder / "go").touch()
    caller.result()


def test_a_worker_that_only_serves_is_quiet_and_a_timeout_names_the_absent(launch):
    server, _client = start(launch)
    assert "it waited for w1" in server.begin("rpc.shutdown(timeout=0.5)").error()
    assert "has waited" not in server.process.output
