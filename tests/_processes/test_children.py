"""What a child has of multiprocessing's spawned processes, and how it and its own children end."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import eventually, is_running

import rpcfast as rpc
from rpcfast._processes import serving, spawn, supervised
from rpcfast._worker.lifecycle import current_worker


def test_a_worker_is_a_spawned_process_of_multiprocessing(launch):
    program = """
        import multiprocessing, os, sys, rpcfast as rpc
        from multiprocessing.shared_memory import SharedMemory

        name = multiprocessing.current_process().name[:5]
        sys.stdout.write(f"imported by {name} {sys.argv[1:]}\\n")  # in one piece

        def look(name):
            SharedMemory(name).close()
            parent = multiprocessing.parent_process()
            return multiprocessing.current_process().name, parent.pid, parent.is_alive()

        if __name__ == "__main__":
            block = SharedMemory(create=True, size=1)
            with rpc.LocalCluster(2) as workers:
                names, *rest = zip(*(rpc.rpc_sync(each, look, (block.name,)) for each in workers))
            assert len(set(names)) == 2 and rest == [(os.getpid(),) * 2, (True, True)]
            multiprocessing.set_start_method("fork")  # which raises if anyone has chosen before
            block.close()
            block.unlink()
    """
    lines = launch.script(program, "a b").finish().splitlines()
    assert lines == [f"imported by {name} ['a b']" for name in ("MainP", "Spawn", "Spawn")]


def start_sleeper(**settings):
    return subprocess.Popen(["sleep", "60"], **settings).pid


def test_what_a_dead_worker_started_ends_and_a_replacement_keeps_its_index(base_options, tmp_path):
    address = f"file://{tmp_path}/group"
    cluster = rpc.LocalCluster(2, rpc.Options(init_method=address, **base_options))
    _, worker = cluster.start()
    try:
        sockets = psutil.Process(cluster.pid(worker)).net_connections()
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}

        def replace():
            assert supervised.replace(current_worker(), current_worker().agent.find(worker).uid)

        for end in replace, lambda: os.kill(cluster.pid(worker), serving.REPLACE_SIGNAL):
            sleeper, uid = rpc.rpc_sync(worker, start_sleeper), current_worker().agent.find(2).uid
            end()
            eventually(lambda: not is_running(sleeper))  # noqa: B023
            eventually(lambda: current_worker().agent.find(2).uid != uid)  # noqa: B023
            assert rpc.rpc_sync(worker, spawn.own_index) == 1
        pids = [cluster.pid(1), cluster.pid(2)]
    finally:
        rpc.shutdown()
    assert not any(map(is_running, pids))
    cluster.close()


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel ends the ranks of `run`")
@pytest.mark.parametrize("starter", ["cluster", "run"])
def test_children_and_theirs_end_with_a_killed_parent(launch, starter):
    script = launch.write("""
        import os, subprocess, time, rpcfast as rpc

        def work():
            print("pids", os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
            time.sleep(60)

        if __name__ == "__main__":
            if "RANK" in os.environ:
                work()
            with rpc.LocalCluster(1):
                rpc.rpc_sync(1, work)
    """)
    words = ["-m", "rpcfast", "run", "-n", 1] if starter == "run" else []
    parent = launch.command(sys.executable, *words, script)
    pids = parent.expect("pids").split()[-2:]
    parent.signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)))


def test_a_frozen_worker_is_killed_once_it_is_lost(base_options):
    cluster = rpc.LocalCluster(1, rpc.Options(heartbeat_timeout=0.5, **base_options))
    with cluster:
        os.kill(pid := cluster.pid(1), signal.SIGSTOP)
        assert isinstance(rpc.rpc_async(1, time.sleep, (0,)).exception(), rpc.WorkerLost)
        eventually(lambda: not is_running(pid))


def test_a_worker_does_not_exit_under_the_last_step_of_a_stream(launch):
    program = """
        import atexit, threading, time, rpcfast as rpc
        from rpcfast._cluster import tuning as closing
        from rpcfast._worker import tuning

        closing.THREAD_SECONDS = tuning.LAST_STEP_SECONDS = 0.05
        began, files = threading.Event(), []

        def steps(kind):
            atexit.register(print, kind, "exits")
            files.append(open(kind, "w"))
            files[0].write("kept")
            yield
            try:
                began.set()
                while True:
                    time.sleep(0.01 if kind == "busy" else 60)
            finally:
                print(kind, "has ended")

        def has_begun():
            return began.wait()

        if __name__ == "__main__":
            with rpc.LocalCluster(2) as workers:
                for worker, kind in zip(workers, ["busy", "blocked"]):
                    with rpc.stream(worker, steps, (kind,)) as stream:
                        next(stream)
                        rpc.rpc_sync(worker, has_begun)
    """
    output = launch.script(program).finish()
    assert output.index("busy has ended") < output.index("busy exits")
    assert "blocked exits" in output and "Worker" not in output
    assert (launch.folder / "blocked").read_text() == "kept"
