"""A LocalCluster's processes: their restarts, their output, and their ends."""

import os
import queue
import signal
import sys
import time

import pytest
from support import eventually, is_running

import rpcfast as rpc
from rpcfast._processes import restarts, tuning


def test_workers_come_back_are_restarted_and_added(base_options, caplog):
    cluster = rpc.LocalCluster(1, rpc.Options(**base_options), restarts=1)
    with cluster as (worker,):
        events = queue.Queue()
        rpc.subscribe(lambda event, _: events.put(event))
        os.kill(first := cluster.pid(worker), signal.SIGKILL)
        assert [events.get(timeout=30) for _ in "12"] == ["lost", "joined"]
        assert rpc.rpc_sync(worker, os.getpid) == cluster.pid("worker1") != first
        assert f"(process {first}) was ended by signal 9 (SIGKILL" in caplog.text

        stuck = rpc.rpc_async(worker, time.sleep, (1000,))
        os.kill(second := cluster.pid(1), signal.SIGSTOP)
        cluster.restart(worker)
        assert rpc.rpc_sync(worker, os.getpid) == cluster.pid(worker) != second
        assert isinstance(stuck.exception(), rpc.WorkerLost)

        (new,) = cluster.add()
        assert (new.name, rpc.rpc_sync(worker, rpc.rpc_sync, (new, abs, (-3,)))) == ("worker2", 3)
        assert isinstance(rpc.rpc_async(worker, os._exit, (7,)).exception(), rpc.WorkerLost)
        eventually(lambda: "exited with code 7.\n" in caplog.text)
        with pytest.raises(ValueError, match="this process"):
            cluster.restart(0)
        with pytest.raises(ValueError, match="negative"):
            cluster.add(-1)
        pids = [first, second, cluster.pid(worker), cluster.pid(new)]
    assert not any(map(is_running, pids))
    with pytest.raises(rpc.RpcError, match="not running"):
        cluster.add()


def test_a_worker_that_keeps_dying_at_its_start_is_given_longer_pauses(launch):
    script = launch.script("""
        import logging, os, sys, rpcfast as rpc
        from rpcfast._processes import restarts
        from support import eventually

        def hook(): ...

        if os.path.exists("broken"):
            os._exit(5)

        if __name__ == "__main__":
            streaks = []
            restarts.restart_delay = lambda failed_starts: streaks.append(failed_starts) or 0
            with rpc.LocalCluster(1, restarts=3):
                open("broken", "w").close()
                rpc.rpc_async(1, os._exit, (1,)).exception()
                eventually(lambda: len(streaks) == 3)
            print(streaks)
    """)
    output = script.finish()
    assert "[0, 1, 2]" in output
    assert "exited with code 5. Restart 2 of 3 follows." in output
    delays = [restarts.restart_delay(count) for count in (0, 1, 2, 10**6)]
    assert delays == [0, 0.2, 0.4, tuning.LONGEST_RESTART_DELAY_SECONDS]


def test_prints_come_at_once_and_exits_are_waited_for(launch):
    program = """
        import atexit, ctypes, os, threading, time, rpcfast as rpc
        from rpcfast._processes import tuning

        def save(name):
            while not os.path.exists(f"{name} may end"):
                time.sleep(0.005)
            print(name, "ended")

        def train():
            print("step 1")
            atexit.register(save, "handler")
            threading.Thread(target=save, args=("thread",), daemon=False).start()

        def crash():
            print("step 2")
            ctypes.CDLL(None).puts(b"from C")
            os._exit(1)

        if __name__ == "__main__":
            tuning.EXIT_REPORT_SECONDS = 0.2
            with rpc.LocalCluster(2):
                rpc.rpc_sync(1, train)
                input()
                rpc.rpc_async(2, crash).exception()
    """
    script = launch.script(program, env={"PYTHONUNBUFFERED": None})
    script.expect("step 1")
    script.tell()
    script.expect("step 2")
    for name in "thread", "handler":
        script.expect("exit handlers and non-daemon threads of 'worker1' (process")
        (launch.folder / f"{name} may end").touch()
        script.expect(f"{name} ended")
    assert "from C" in script.finish()


def test_a_later_entry_of_the_path_reaches_old_and_new_workers(base_options, tmp_path, monkeypatch):
    (tmp_path / "added_later.py").write_text("def answer(): return 42")
    cluster = rpc.LocalCluster(1, rpc.Options(**base_options))
    with cluster:
        assert rpc.rpc_sync(1, abs, (-1,)) == 1
        monkeypatch.syspath_prepend(tmp_path)
        import added_later

        del sys.modules["added_later"]
        monkeypatch.setitem(sys.modules, "added_later", added_later)
        assert rpc.rpc_sync(1, added_later.answer) == 42
        assert rpc.rpc_sync(cluster.add()[0], added_later.answer) == 42
