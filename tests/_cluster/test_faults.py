"""Killed, frozen and forked processes, and every way of ending."""

import asyncio
import os
import queue
import resource
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
from groups import Member, everyone, form, local_url, names
from support import (
    FREE_THREADED,
    echo,
    eventually,
    hold_the_gil,
    is_running,
    is_set,
    out_of_band,
    set_event,
    wait_event,
)

import rpcfast as rpc
from rpcfast.functions import async_execution
from rpcfast.futures import Future, fork


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_killed_worker_fails_its_calls_and_the_rest_go_on(transport):
    with rpc.LocalCluster(3, rpc.Options(transport=transport)):
        events = queue.Queue()
        rpc.subscribe(lambda *event: events.put(event))
        pid = rpc.rpc_sync(1, os.getpid)
        pending = rpc.rpc_async(1, wait_event, ("never",), timeout=0)
        waiting = [fork(rpc.barrier), rpc.rpc_async(2, rpc.barrier)]
        os.kill(pid, signal.SIGKILL)
        for future in pending, *waiting, rpc.rpc_async(1, echo, (1,)):
            with pytest.raises(ConnectionError, match="'worker1' is gone"):
                future.wait()
        assert events.get(timeout=30) == ("lost", rpc.WorkerInfo("worker1", 1))
        eventually(lambda: rpc.rpc_sync(3, names) == ["worker0", "worker2", "worker3"])
        assert rpc.rpc_sync(2, rpc.rpc_sync, (3, echo, (5,))) == 5


def fork_a_lingering_child():
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        signal.pause()
        os._exit(0)
    return os.getpid(), pid


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_death_is_noticed_while_a_forked_child_lives(cluster, transport):
    cluster(transport=transport, heartbeat_timeout=600)
    parent, child = rpc.rpc_sync(1, fork_a_lingering_child)
    try:
        assert rpc.rpc_sync(1, echo, (1,)) == 1
        os.kill(parent, signal.SIGKILL)
        eventually(lambda: names() == ["worker0"])
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_frozen_worker_is_noticed_during_a_transfer(cluster, transport):
    cluster(transport=transport, heartbeat_timeout=2)
    os.kill(rpc.rpc_sync(1, os.getpid), signal.SIGSTOP)
    with pytest.raises(rpc.WorkerLost, match="worker1"):
        rpc.rpc_sync(1, len, (bytearray(64 << 20),), timeout=0)


def test_a_worker_that_holds_the_gil_is_alive_even_to_a_new_connection(cluster):
    cluster(2, heartbeat_timeout=1.5, transport="tcp")
    busy = rpc.rpc_async(1, hold_the_gil, (3,))
    assert rpc.rpc_sync(2, lambda: rpc.rpc_sync(1, echo, (1,))) == 1
    assert busy.wait() == 0
    assert len(names()) == 3


SURVIVOR = """
    import os, sys
    import rpcfast as rpc
    from support import echo, eventually

    rpc.init_rpc(rpc_backend_options=rpc.Options(heartbeat_timeout=2))
    rank, victim = rpc.get_worker_info().id, int(os.environ["VICTIM"])
    rpc.barrier()
    print("ready")
    eventually(lambda: len(rpc.get_worker_infos()) < 4)
    if rank == victim:
        eventually(lambda: not rpc.get_worker_infos())
        print(rpc.rpc_async((rank + 1) % 4, echo, (1,), timeout=0).exception())
    else:
        survivors = rpc.get_worker_infos()
        assert [rpc.rpc_sync(each, echo, (1,)) for each in survivors] == [1] * 3
        print("survivors", sorted(rpc.all_gather(rank, survivors).values()))
    sys.stdin.readline()
    rpc.shutdown()
"""


@pytest.mark.logs_errors("has declared this worker")
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_survivors_agree_and_shut_down_and_a_sleeper_learns_its_fate(launch, victim, fate):
    processes = launch.ranks(SURVIVOR, 4, env={"VICTIM": victim})
    for process in processes:
        process.expect("ready")
    lost = processes.pop(victim)
    lost.signal(fate)
    for process in processes:
        process.expect(f"survivors {[rank for rank in range(4) if rank != victim]}")
    if fate == signal.SIGSTOP:
        lost.signal(signal.SIGCONT)
        lost.expect(f": the group has declared this worker, 'worker{victim}', lost")
        processes.append(lost)
    for process in processes:
        process.tell()
    for process in processes:
        process.finish()


@pytest.mark.logs_errors("has declared this worker")
def test_a_coordinator_that_is_given_up_on_does_not_take_its_accuser_with_it(launch):
    """As when it wakes from a freeze just after the first of its peers has timed it out."""
    members = form([Member(launch) for _ in range(4)], local_url())
    accused, successor, _, accuser = members
    everyone(members, "[rpc.rpc_sync(rank, int) for rank in range(4)]")
    everyone(members, "worker = rpc._worker.lifecycle.current_worker() ;; None")
    accused("rpc._cluster.tuning.CATCH_UP_SECONDS = 60 ;; None")  # for a busy machine
    accused(
        "heard, react = [], worker.transport.on_rejected ;; "
        "worker.transport.on_rejected = lambda *why: heard.append(react(*why)) ;; None"
    )
    successor.process.signal(signal.SIGSTOP)  # holds up the group's verdict
    accuser(
        "membership = worker.group.membership ;; "
        "worker._control.post(membership.remove, membership.coordinator, 'it timed out')"
    )
    eventually(lambda: accused("len(heard)"))
    successor.process.signal(signal.SIGCONT)
    accused.sees()
    for member in members[1:]:
        member.sees("w1", "w2", "w3")


def test_the_coordinator_may_die_while_the_others_are_in_shutdown(launch):
    script = """
        import os, signal
        import rpcfast as rpc
        from support import eventually

        rpc.init_rpc()
        if rpc.get_worker_info().id == 0:
            for rank in 1, 2:
                eventually(lambda: rpc.rpc_sync(rank, rpc.debug_info)["shutting_down"])
            os.kill(os.getpid(), signal.SIGKILL)
        rpc.shutdown()
        print("closed")
    """
    assert all("closed" in process.finish() for process in launch.ranks(script, 3)[1:])


def pass_on(hops):
    if hops:
        rpc.rpc_async(hops % 3, lambda: None).then(
            lambda _: rpc.rpc_async(hops % 3, pass_on, (hops - 1,))
        )
    else:
        rpc.rpc_async(0, set_event, ("last hop",))


def test_a_graceful_shutdown_waits_for_work_that_nobody_awaits():
    with rpc.LocalCluster(2):
        rpc.rpc_async(1, pass_on, (1000,))
    assert is_set("last hop")


@async_execution
def never_answer():
    return Future()


def test_a_deferred_call_that_timed_out_does_not_block_shutdown():
    with rpc.LocalCluster(1), pytest.raises(rpc.CallTimeout):
        rpc.rpc_sync(1, never_answer, timeout=0.05)


@pytest.mark.parametrize("how", [{"graceful": False}, {"timeout": 0.1}])
def test_an_abrupt_shutdown_fails_what_is_pending(cluster, how):
    cluster()
    pending = rpc.rpc_async(1, never_answer, timeout=0).then(Future.value)
    if "timeout" in how:
        eventually(
            lambda: rpc._worker.lifecycle.current_worker().group.shutdown._entered
        )  # by worker1
        with pytest.raises(rpc.CallTimeout, match="still had work"):
            rpc.shutdown(**how)
    else:
        rpc.shutdown(**how)
    with pytest.raises(rpc.RpcError, match="shut down"):
        pending.wait(30)
    with pytest.raises(rpc.RpcError, match="has shut down"):
        rpc.rpc_sync(1, echo, (1,))


def test_a_graceful_shutdown_inside_a_handler_is_refused(cluster):
    cluster()
    with pytest.raises(rpc.RpcError, match="inside a handler"):
        rpc.rpc_sync(1, rpc.shutdown)


async def nothing():
    pass


def test_nothing_is_left_behind(launch):
    script = """
        import gc, os, tempfile, threading
        from multiprocessing import resource_tracker
        import rpcfast as rpc
        from support import echo, eventually
        from test_faults import nothing

        def census():
            gc.collect()
            files = os.listdir(tempfile.gettempdir())
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), files

        resource_tracker.ensure_running()  # multiprocessing's, which stays until the exit
        before = census()
        for graceful in True, False, True:
            with rpc.LocalCluster(2):
                pids = [rpc.rpc_sync(rank, os.getpid) for rank in (1, 2)]
                rpc.rpc_sync(0, nothing)
                rpc.remote(1, echo, (bytes(1 << 20),)).to_here()
                rpc.shutdown(graceful)
            eventually(lambda: threading.active_count() == 1, 5)
            assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
            eventually(lambda: census() == before, 5)
        print("clean")
    """
    if not Path("/proc/self/fd").exists():
        pytest.skip("needs /proc")
    with tempfile.TemporaryDirectory() as short_path:
        assert launch.script(script, env={"TMPDIR": short_path}).finish() == "clean\n"


@pytest.mark.parametrize(("last_line", "status"), [("pass", 0), ("1 / 0", 1), ("sys.exit(3)", 3)])
def test_exit_without_shutdown(launch, last_line, status):
    script = f"""
        import os, sys
        import rpcfast as rpc
        from support import eventually, is_set, wait_event

        rpc.init_rpc()
        if rpc.get_worker_info().id == 1:
            rpc.rpc_async(0, wait_event, ("never", "running")).exception()
            rpc.shutdown()
        else:
            keep = rpc.remote(1, bytearray, (1 << 20,)), rpc.RRef(1)
            eventually(lambda: is_set("running"))
            {last_line}
    """
    with tempfile.TemporaryDirectory() as short_path:
        leaver, other = launch.ranks(script, 2, env={"TMPDIR": short_path})
        assert "rpcfast" not in leaver.finish(status)
        other.finish()
        assert os.listdir(short_path) == []


def test_a_local_cluster_does_not_outlive_a_killed_parent(launch):
    script = """
        import os, sys
        import rpcfast as rpc
        from test_faults import hold_the_gil

        with rpc.LocalCluster(2):
            pids = rpc.rpc_sync(1, os.getpid), rpc.rpc_sync(2, os.getpid)
            rpc.rpc_async(1, hold_the_gil, (600,))
            print("pids", *pids)
            sys.stdin.readline()
    """
    parent = launch.script(script)
    pids = parent.expect("pids").split()[1:]
    parent.signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.unsanitized
def test_a_forked_child_gets_errors_and_its_exit_harms_nothing(launch):
    script = """
        import os, sys
        import rpcfast as rpc
        from support import echo, set_event, wait_event

        with rpc.LocalCluster(1):
            rref, pending = rpc.remote(1, list), rpc.rpc_async(1, wait_event, ("go",))
            if os.fork() == 0:
                for use in lambda: rpc.rpc_sync(1, echo, (1,)), rref.to_here, pending.wait:
                    try:
                        use()
                    except rpc.RpcError as error:
                        print("fork" in str(error))
                assert rpc.futures.fork(abs, -1).wait() == 1
                del rref
                sys.exit(0)
            assert os.wait()[1] == 0
            rpc.rpc_sync(1, set_event, ("go",))
            print(pending.wait(), rref.to_here(), rpc.rpc_sync(0, echo, (1,)))
    """
    output = launch.script(script, env={"PYTHONWARNINGS": "ignore"}).finish()
    assert output == "True\nTrue\nTrue\nNone [] 1\n"


def test_an_idle_worker_hardly_wakes(cluster):
    cluster()

    def wakeups_in_a_second():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        threading.Event().wait(1)
        return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

    assert out_of_band(wakeups_in_a_second) < 100


def save_slowly():
    threading.Event().wait(0.5)
    rpc.rpc_sync(0, set_event, ("saved",))


async def start_saving_late():
    await asyncio.sleep(0.3)
    rpc.rpc_async(2, save_slowly)


def test_shutdown_waits_for_what_a_deferred_handler_starts():
    with rpc.LocalCluster(2):
        rpc.rpc_async(1, start_saving_late)
    assert is_set("saved")


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_the_leader_may_close_right_after_all_gather(launch, transport):
    script = """
        import time, rpcfast as rpc

        class SlowToPack:
            def __reduce__(self):
                time.sleep(0.02 * rpc.get_worker_info().id + 0.01)  # so the leader comes first
                return SlowToPack, ()

        rpc.init_rpc()
        print(len(rpc.all_gather((bytes(4 << 20), SlowToPack()))), "gathered")
    """
    for process in launch.ranks(script, 3, env={"RPCFAST_TRANSPORT": transport}):
        assert "3 gathered" in process.finish()


def test_a_leader_that_closes_waits_for_a_member_that_stalls(launch):
    leader, member = form([Member(launch), Member(launch)], local_url())
    member.begin("len(rpc.all_gather(b'')['w0'])")
    leader(
        "support.eventually(lambda: bool(rpc._worker.lifecycle.current_worker().barriers._waiting))"
    )
    member.process.signal(signal.SIGSTOP)
    leader.begin("rpc.all_gather(bytes(4 << 20)) ;; rpc.shutdown(graceful=False) ;; os._exit(0)")
    with pytest.raises(subprocess.TimeoutExpired):
        leader.process.popen.wait(2)
    member.process.signal(signal.SIGCONT)
    assert member.result() == 4 << 20


def test_a_local_cluster_is_entered_once_at_a_time():
    cluster = rpc.LocalCluster(1)
    for _ in range(2):
        with cluster:
            with pytest.raises(rpc.RpcError, match="running already"):
                cluster.__enter__()
            assert rpc.rpc_sync(1, abs, (-1,)) == 1


@pytest.mark.skipif(FREE_THREADED, reason="it starves the worker by holding the GIL")
def test_a_worker_that_was_starved_accuses_nobody_for_it(launch):
    """Its peer is silent for longer than the timeout, while it has no GIL to notice with."""
    members = form([Member(launch), Member(launch)], local_url(), heartbeat_timeout=3)
    first, second = members
    first("import ctypes ;; worker = rpc._worker.lifecycle.current_worker() ;; 0")
    second.process.signal(signal.SIGSTOP)
    eventually(lambda: first("len(worker._control.ask(worker.transport.outages))"))
    for _ in range(3):
        first("ctypes.PyDLL(None).sleep(1)")
    second.process.signal(signal.SIGCONT)
    first.reaches("w1", second)
    assert everyone(members, "names()") == [["w0", "w1"]] * 2


def count_heartbeats():
    worker = rpc._worker.lifecycle.current_worker()
    return sum(each.is_watched for each in worker.transport._reconnectors.values())


def test_a_peer_has_heartbeats_only_while_it_keeps_us_waiting(cluster, caplog):
    cluster(3, heartbeat_timeout=1)
    assert count_heartbeats() == 2
    call = rpc.rpc_async(3, wait_event, ("watched",))
    eventually(lambda: count_heartbeats() == 3)
    rpc.rpc_sync(3, set_event, ("watched",))
    call.wait()
    eventually(lambda: count_heartbeats() == 2)
    assert rpc.rpc_sync(3, echo, (1,)) == 1
    assert "'worker3'" not in caplog.text
