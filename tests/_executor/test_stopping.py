"""Stopping tasks: in an Executor's own processes, on supervised workers, and on any other."""

import ctypes
import itertools
import os
import signal
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import pool_tasks as tasks
import pytest
from groups import Member, form, local_url
from support import FREE_THREADED, PATIENCE, eventually, is_running, wait_for_file

import rpcfast as rpc


def begin(pool, folder, task=tasks.sleep_and_clean_up):
    """A task that has started, and the id of its process."""
    future = pool.submit(task, folder)
    return future, started_in(folder)


def started_in(folder):
    eventually(lambda: (folder / "began").exists() and (folder / "began").read_text())
    return int((folder / "began").read_text())


def hold_the_gil(folder):
    try:
        (folder / "began").write_text(str(os.getpid()))
    finally:  # a quick interrupt may come before the GIL is held
        ctypes.PyDLL(None).sleep(600)


class TestOnEachKindOfWorker:
    @pytest.fixture(scope="class", params=["processes", "cluster"])
    @classmethod
    def pool(cls, request, base_options):
        if request.param == "processes":
            with rpc.Executor(1, retries=1) as pool:
                yield pool
        else:
            with rpc.LocalCluster(1, rpc.Options(**base_options)), rpc.Executor(retries=1) as pool:
                yield pool

    def test_an_interrupt_raises_in_the_task_and_spares_its_process(self, pool, tmp_path):
        running, pid = begin(pool, tmp_path)
        waiting, following = pool.submit(abs, 1), pool.submit(os.getpid)
        pool.interrupt(waiting)
        pool.interrupt(running)
        error = running.exception(PATIENCE)
        assert (type(error), waiting.cancelled()) == (rpc.CallCancelled, True)
        assert "in sleep_and_clean_up" in str(error.__cause__)
        assert (tmp_path / "cleaned up").read_text() == "interrupted: True"
        assert following.result(PATIENCE) == pid
        pool.interrupt(following)  # too late, and harmless
        assert following.result() == pid

    @pytest.mark.parametrize("how", ["closed", "dropped"])
    def test_a_map_that_ends_early_stops_its_tasks(self, pool, tmp_path, how):
        results = pool.map(tasks.sleep_and_clean_up, [None, tmp_path, tmp_path, tmp_path])
        next(results)
        pid = started_in(tmp_path)
        if how == "closed":
            results.close()
            assert list(results) == []
        del results
        assert pool.submit(os.getpid).result(PATIENCE) == pid

    def test_ctrl_c_stops_the_task_that_is_waited_for(self, pool, tmp_path):
        running, pid = begin(pool, tmp_path)
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            running.result()
        pool.interrupt(running)  # in case that came before the wait
        assert pool.submit(os.getpid).result(PATIENCE) == pid

    @pytest.mark.skipif(FREE_THREADED, reason="there is no GIL to hold")
    def test_a_task_that_holds_the_gil_loses_its_process(self, pool, tmp_path):
        running, pid = begin(pool, tmp_path, hold_the_gil)
        following = pool.submit(tasks.index_and_pid)
        pool.interrupt(running)
        assert type(running.exception(PATIENCE)) is rpc.CallCancelled
        index, successor = following.result(PATIENCE)
        assert (index, successor != pid, is_running(pid)) == (0, True, False)


def test_a_time_limit_counts_from_each_tasks_start():
    seconds = [0] * 300 + [600, 0.2, 0.2, 0.2] + [0] * 300
    with rpc.Executor(1, retries=1, task_timeout=0.5) as pool:
        results = list(pool.map(time.sleep, seconds, return_exceptions=True))
    error = results.pop(300)
    assert (type(error), set(results)) == (rpc.CallTimeout, {None})
    assert "task_timeout of 0.5 s" in str(error)


@pytest.mark.parametrize("method", ["terminate_workers", "kill_workers"])
def test_ending_the_workers_ends_every_task(tmp_path, method):
    pool = rpc.Executor(1, retries=3)
    running, pid = begin(pool, tmp_path)
    waiting = pool.submit(abs, 1)
    getattr(pool, method)()
    assert isinstance(running.exception(PATIENCE), BrokenProcessPool)
    assert waiting.cancelled()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    pool.shutdown()
    assert not is_running(pid)


def test_on_a_worker_that_nobody_supervises(launch, tmp_path):
    """A task is raised in if it runs Python code, and is left behind if it does not."""
    first, worker, second = (Member(launch) for _ in range(3))
    form([first, worker, second], local_url(), elastic=True)
    for driver in first, second:
        driver("import pool_tasks as tasks, pathlib ;; here = pathlib.Path() ;; None")
        driver("pool = rpc.Executor(['w1'], None, tasks.remember, [4]) ;; None")
    assert second("pool.submit(tasks.recall).result()") == (4, True)
    first("held = pool.submit(tasks.sleep_and_clean_up, here) ;; None")
    started_in(tmp_path)
    assert first("pool.interrupt(held) ;; type(held.exception()).__name__") == "CallCancelled"
    assert second("pool.submit(tasks.recall).result()") == (4, True)
    (tmp_path / "began").unlink()
    first("held = pool.submit(tasks.sleep_and_clean_up, here, 0.01) ;; None")
    started_in(tmp_path)
    os.kill(first.pid, signal.SIGKILL)
    eventually((tmp_path / "cleaned up").exists)
    assert second("pool.submit(tasks.index_and_pid).result()") == (0, worker.pid)


def test_a_map_that_is_closed_while_it_reads_its_input_ends():
    def source():
        yield from (1, 2, 3)
        results.close()
        yield 4

    with rpc.Executor(1) as pool:
        results = pool.map(abs, source(), buffersize=2)
        assert list(itertools.islice(results, 10)) == [1]


def test_ctrl_c_while_a_batchs_results_are_loaded_loses_none(tmp_path, monkeypatch):
    def cancel_behind_results(folder):
        """The manager thread is held in a callback, so they stay in the journal."""
        folder.mkdir()
        first = pool.submit(wait_for_file, folder / "start")
        first.add_done_callback(lambda _: wait_for_file(folder / "go"))
        rows = [None] * 200 + [str(folder), None]
        futures.extend(pool.submit(tasks.interrupt_or_wait, row) for row in rows)
        (folder / "start").touch()
        eventually((folder / "began").exists)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(tasks.InterruptsWhenLoaded, "is_armed", True)
                futures[-2].cancel()
        finally:
            (folder / "go").touch()

    futures = []
    with rpc.Executor(1) as pool:
        pool.submit(tasks.interrupt_or_wait, None).result()
        with pytest.raises(KeyboardInterrupt):
            for attempt in itertools.count():  # the waiting task may have been its batch's first
                cancel_behind_results(tmp_path / str(attempt))
        assert all(each.result(PATIENCE).has_state for each in futures)


def test_a_process_that_a_task_forks_takes_ctrl_c():
    with rpc.Executor(1) as pool:
        assert pool.submit(tasks.fork_and_interrupt).result(PATIENCE) == 7
