"""The mirror, `share`, clients and profiles, through kills, resets and stops."""

import contextlib
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from _share.test_share import claim_host, shared_files
from _transport.test_reconnection import count, most_runs, reconnections
from groups import Member, local_url
from proxy import Proxy
from support import PATIENCE, eventually, kill, wait_for_file

import rpcfast as rpc
from rpcfast.futures import wait_all
from rpcfast.profiler import profile, record_function

CELL = """
import os, support

SCALE = 1

class Model:
    def __init__(self, began=None, gate=None):
        self.built_with = SCALE
        if gate:
            began.touch()
            support.wait_for_file(gate)

    def answer(self):
        return self.built_with, SCALE

def die_once(mark, gate):
    if not mark.exists():
        mark.touch()
        support.wait_for_file(gate)
        os._exit(1)
    return SCALE
"""


@pytest.fixture
def notebook():
    module = types.ModuleType("__main__")
    exec(CELL, vars(module))
    return module


def test_a_restart_runs_the_old_factory_and_leaves_newer_code_in_place(cluster, notebook):
    first, second = cluster(2)
    old = rpc.start_service("old", notebook.Model, on=first, restarts=1)
    notebook.SCALE = 2
    new = rpc.start_service("new", notebook.Model, on=second)
    kill(first)
    assert old.rpc_sync().answer() == (1, 2)
    assert new.rpc_sync().answer() == (2, 2)


def test_a_replica_that_is_rebuilt_during_an_update_ends_with_the_new_code(
    cluster, notebook, tmp_path
):
    """It is rebuilt beside the other, whose successor has brought the new code already."""
    first, _ = cluster(2)
    model = rpc.start_service("model", notebook.Model, replicas=2, restarts=1)
    notebook.SCALE = 2
    began, gate = tmp_path / "began", tmp_path / "gate"
    with ThreadPoolExecutor() as threads:
        update = threads.submit(model.update, notebook.Model, (began, gate))
        wait_for_file(began)
        kill(first)
        gate.touch()
        while not update.done():
            assert model.rpc_sync().answer()[0] in (1, 2)
        update.result()
    assert len(model.owners()) == 2
    assert {model.rpc_sync().answer() for _ in range(4)} == {(2, 2)}


def test_a_retried_task_sees_the_globals_of_its_submission(notebook, tmp_path):
    mark, gate = tmp_path / "mark", tmp_path / "gate"
    with rpc.Executor(1, retries=1) as pool:
        retried = pool.submit(notebook.die_once, mark, gate)
        wait_for_file(mark)
        notebook.SCALE = 2
        later = pool.submit(notebook.die_once, mark, gate)
        gate.touch()
        assert (retried.result(PATIENCE), later.result(PATIENCE)) == (1, 2)


def test_shared_data_on_another_host_outlives_the_worker_that_brought_or_made_it(cluster):
    first, second = workers = cluster(2)
    wait_all(rpc.broadcast(workers, claim_host, ("far",)))
    ours = rpc.share(np.arange(1000))
    assert rpc.rpc_sync(first, sum, (ours,)) == 499_500
    theirs = rpc.rpc_sync(first, rpc.share, (np.ones(1000),))
    kill(first)
    assert rpc.rpc_sync(second, np.dot, (ours, theirs)) == 499_500
    del ours, theirs
    eventually(lambda: not shared_files() and not rpc.rpc_sync(second, shared_files))


def test_a_client_keeps_its_calls_code_and_service_across_resets(launch, notebook, monkeypatch):
    url, far = local_url(), Member(launch)
    own = {"bind_address": "127.0.0.1", "advertise_address": "127.0.0.2"}
    far.join(url, "far", transport="tcp", **own).result()
    port, _ = far("import test_reconnection as t ;; t.open_sealed_port()")
    monkeypatch.setenv("RPCFAST_TRANSPORT", "tcp")
    with contextlib.closing(Proxy(port, ("127.0.0.2", port))) as relay, rpc.connect(url):
        model, kept = rpc.start_service("model", notebook.Model), rpc.remote("far", list, ("ab",))
        for scale in 2, 3:
            calls = [rpc.rpc_async("far", count, ((scale, n),)) for n in range(200)]
            relay.cut()
            notebook.SCALE = scale
            model.update(notebook.Model)
            assert model.rpc_sync().answer() == (scale, scale)
            assert [key for key, _ in wait_all(calls)] == [(scale, n) for n in range(200)]
            eventually(lambda cuts=scale - 1: reconnections() >= cuts)
        assert (rpc.rpc_sync("far", most_runs), kept.to_here()) == (1, ["a", "b"])


def sleep_in_a_scope(began):
    with record_function("sleeping"):
        began.touch()
        time.sleep(600)


def add_in_a_scope():
    with record_function("adding"):
        return 1 + 1


def test_a_stopped_task_closes_its_scopes_in_a_profile(tmp_path):
    with rpc.Executor(1) as pool, profile() as prof:
        stopped = pool.submit(sleep_in_a_scope, tmp_path / "began")
        wait_for_file(tmp_path / "began")
        pool.interrupt(stopped)
        assert isinstance(stopped.exception(PATIENCE), rpc.CallCancelled)
        assert pool.submit(add_in_a_scope).result() == 2
    scopes = [each for each in prof.events() if each.is_remote]
    assert [each.name.rpartition(": ")[2] for each in scopes] == ["sleeping", "adding"]
    assert [bool(each.error) for each in scopes] == [True, False]
    assert [bool(each.cpu_parent.error) for each in scopes] == [True, False]
    assert not any(each.is_unfinished for each in prof.events())
