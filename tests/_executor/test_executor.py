"""An Executor with processes of its own, held to what ProcessPoolExecutor does."""

import asyncio
import concurrent.futures as cf
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import tracemalloc
from collections import Counter
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pool_tasks as tasks
import pytest
from support import eventually, is_running

import rpcfast as rpc
from rpcfast._processes import thread_limits


@pytest.fixture(scope="module")
def pool():
    with rpc.Executor(2) as executor:
        yield executor


@pytest.fixture(scope="module")
def single():
    with rpc.Executor(1, initializer=tasks.remember, initargs=("set up",)) as executor:
        yield executor


def hold(executor, folder):
    """Occupy one worker until the file `go` exists."""
    held = executor.submit(tasks.wait_for_file, folder / "go", folder / "began")
    eventually((folder / "began").exists)
    return held


def test_submit_and_map_give_the_standard_results(pool):
    future = pool.submit(dict, self=1, fn=2)
    assert isinstance(future, cf.Future)
    assert future.result() == {"self": 1, "fn": 2}
    assert list(pool.map(pow, range(999), itertools.repeat(2))) == [n * n for n in range(999)]
    for chunksize in 1, 7, 50:
        assert list(pool.map(abs, iter(range(0, -20, -1)), chunksize=chunksize)) == [*range(20)]
    assert list(pool.map(abs, [])) == list(pool.map(abs)) == []

    async def in_asyncio():
        return await asyncio.get_running_loop().run_in_executor(pool, lambda: 32)

    assert asyncio.run(in_asyncio()) == 32


def test_tasks_do_not_share_the_global_generator(pool):
    assert list(pool.map(tasks.seeded, range(40))) == list(map(tasks.seeded, range(40)))


def test_small_and_large_values_mix_in_order(pool):
    sizes = [100_000 if n % 37 == 0 else n for n in range(300)]
    assert [len(each) for each in pool.map(np.ones, sizes)] == sizes
    assert list(pool.map(len, map(bytes, sizes))) == sizes


def test_each_task_gets_its_own_copy_of_its_arguments(single):
    shared = [1, 2]
    assert set(single.map(list.pop, [shared] * 2000)) == {2}
    assert set(single.map(shared.pop, [-1] * 2000)) == {2}


def test_errors_keep_their_class_and_traceback(pool):
    results = pool.map(divmod, [1] * 900, range(-500, 400))
    assert len(list(itertools.islice(results, 500))) == 500
    with pytest.raises(ZeroDivisionError):
        next(results)
    error = pool.submit(tasks.fail, KeyError("k")).exception()
    assert type(error) is KeyError
    assert "in fail" in str(error.__cause__)
    assert pool.submit(sys.exit, 3).exception().code == 3


@pytest.mark.logs_errors("pickle")
def test_what_cannot_be_sent_fails_only_its_own_task(pool):
    arguments = [threading.Lock() if n == 400 else n for n in range(800)]
    futures = [pool.submit(id, each) for each in arguments]
    assert [n for n, future in enumerate(futures) if future.exception()] == [400]
    futures = [pool.submit(threading.Lock if n == 400 else int) for n in range(800)]
    assert [n for n, future in enumerate(futures) if future.exception()] == [400]
    assert "pickle" in str(futures[400].exception())


def test_a_slow_task_holds_up_no_other(pool, tmp_path):
    eventually(lambda: len(set(pool.map(lambda _: os.getpid(), range(500)))) == 2)
    before = [pool.submit(abs, n) for n in range(1000)]
    slow = pool.submit(tasks.wait_for_file, tmp_path / "go")
    after = [pool.submit(abs, n) for n in range(1000)]
    assert not cf.wait(before + after, timeout=20).not_done
    eventually(slow.running)
    assert not slow.cancel()
    (tmp_path / "go").touch()
    slow.result()


def test_a_cancelled_task_never_runs(single, tmp_path):
    log = tmp_path / "log"
    futures = [single.submit(tasks.note, log, n) for n in range(3000)]
    cancelled = {n for n in range(0, 3000, 3)[::-1] if futures[n].cancel()}
    assert not cf.wait(futures, timeout=20).not_done
    assert {n for n, future in enumerate(futures) if future.cancelled()} == cancelled
    assert sorted(map(int, log.read_text().split())) == sorted({*range(3000)} - cancelled)
    held = hold(single, tmp_path)
    assert single.submit(abs, 1).cancel()
    (tmp_path / "go").touch()
    assert not held.cancel()
    held.result()


def test_a_map_that_times_out_cancels_the_rest(single, tmp_path):
    held = hold(single, tmp_path)
    with pytest.raises(TimeoutError):
        next(single.map(tasks.note, [tmp_path / "log"] * 5, range(5), timeout=0.05))
    with pytest.raises(TimeoutError):
        held.result(0.01)
    (tmp_path / "go").touch()
    assert single.submit(tasks.recall).result() == ("set up", True)
    assert not (tmp_path / "log").exists()


def test_a_death_fails_only_the_running_task_and_none_runs_twice(single, tmp_path):
    log = tmp_path / "log"
    futures = [single.submit(tasks.note_and_crash, log, n, 700) for n in range(1000)]
    assert [n for n, future in enumerate(futures) if future.exception()] == [700]
    error = futures[700].exception()
    assert isinstance(error, rpc.WorkerLost)
    assert isinstance(error, BrokenProcessPool)
    assert "SIGKILL" in str(error)
    assert log.read_text().split() == list(map(str, range(1000)))
    assert single.submit(tasks.recall).result() == ("set up", True)


@pytest.mark.unsanitized
def test_a_death_is_noticed_though_a_forked_child_lives_on(single, tmp_path):
    def fork_and_die():
        if os.fork() == 0:
            tasks.wait_for_file(tmp_path / "go")
        os._exit(3)

    error = single.submit(fork_and_die).exception(20)
    (tmp_path / "go").touch()
    assert "exited with code 3" in str(error)


def test_in_a_notebook_prints_and_the_bar_reach_the_cell(launch):
    pytest.importorskip("ipykernel")
    notebook = """
        import io, sys
        from jupyter_client.manager import start_new_kernel

        shown = io.StringIO()  # the kernel cuts output into messages at any point

        def show(message):
            print(message["content"].get("text", ""), end="", file=shown)

        manager, client = start_new_kernel()
        try:
            for cell in sys.argv[1:]:
                client.execute_interactive(cell, timeout=60, output_hook=show)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
        print("cells:", ascii(shown.getvalue()))
    """
    cells = [
        "import rpcfast as rpc\npool = rpc.Executor(1)\ndef f(n): return n + 1",
        "print('first', sum(pool.map(f, range(3), progress=True)))",
        "def f(n): print('task', -n)\nwith pool: pool.submit(f, 7)",
    ]
    env = {"IPYTHONDIR": launch.folder, "JUPYTER_DATA_DIR": launch.folder}
    output = launch.script(notebook, *cells, env=env).finish(seconds=90)
    shown = output.partition("cells:")[2].splitlines()[0]
    assert all(text in shown for text in ("3/3", "first 6", "-7\\n"))
    assert "ipywidgets" not in output


def test_retries_cover_deaths_and_not_errors(tmp_path):
    with rpc.Executor(2, retries=1) as executor:
        log, arguments = tmp_path / "log", (range(500), [300] * 500)
        assert list(executor.map(tasks.note_and_crash, [log] * 500, *arguments)) == [*range(500)]
        assert Counter(log.read_text().split()).most_common(2)[0] == ("300", 2)
        assert len(log.read_text().split()) == 501
        poison = executor.submit(tasks.note_and_crash, tmp_path / "poison", 1, 1, times=9)
        raised = executor.submit(tasks.note_and_fail, tmp_path / "raised")
    assert isinstance(poison.exception(), rpc.WorkerLost)
    assert (tmp_path / "poison").read_text() == "1\n1\n"
    assert str(raised.exception()) == (tmp_path / "raised").read_text().strip()


def test_shutdown_cancels_what_waits_and_leaves_no_process(tmp_path):
    executor = rpc.Executor(max_workers=1)
    held = hold(executor, tmp_path)
    waiting, mapped = executor.submit(abs, 1), executor.map(abs, range(5))
    executor.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled()
    with pytest.raises(cf.CancelledError):
        next(mapped)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    (tmp_path / "go").touch()
    executor.shutdown()
    assert not is_running(held.result(0))


def test_a_dropped_executor_finishes_and_replaces_used_up_processes():
    executor = rpc.Executor(1, max_tasks_per_child=2)
    futures = [executor.submit(os.getpid) for _ in range(3)]
    del executor
    first, second, third = (future.result() for future in futures)
    assert first == second != third
    eventually(lambda: not is_running(first) and not is_running(third))


def test_a_failing_initializer_breaks_the_executor():
    with rpc.Executor(1, initializer=tasks.fail, initargs=[OSError("no model")]) as executor:
        with pytest.raises(BrokenProcessPool, match="no model"):
            executor.submit(abs, 1).result()
        with pytest.raises(BrokenProcessPool):
            executor.submit(abs, 1)


def test_a_long_map_holds_little_more_than_its_results(pool):
    tracemalloc.start()
    try:
        assert all(pool.map(bool, range(1, 10_001)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10_000 * 8 + 700_000


def test_the_cores_are_shared_out_unless_the_user_has_chosen(monkeypatch, pool):
    assert pool.submit(os.getenv, "OMP_NUM_THREADS").result() == os.environ["OMP_NUM_THREADS"]
    monkeypatch.setattr(thread_limits, "usable_cores", lambda: 8)
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    assert "OPENBLAS_NUM_THREADS" not in thread_limits.environment_for(2)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("MKL_NUM_THREADS", "3")
    chosen = thread_limits.environment_for(2)
    assert [chosen[f"{each}_NUM_THREADS"] for each in ("OMP", "OPENBLAS", "MKL")] == list("443")
    assert thread_limits.environment_for(20)["OMP_NUM_THREADS"] == "1"


def test_the_progress_bar_counts_items(pool, capsys):
    assert sum(pool.map(abs, range(25), chunksize=4, progress=True)) == 300
    output = capsys.readouterr()
    assert (output.out, "25/25" in output.err) == ("", True)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: rpc.Executor(0), ValueError, "at least 1"),
        (lambda: rpc.Executor(2.0), TypeError, "must be an int"),
        (lambda: rpc.Executor("worker1"), TypeError, "list of workers"),
        (lambda: rpc.Executor(["worker1"]), rpc.RpcError, "init_rpc"),
        (lambda: rpc.Executor(1, retries=-1), ValueError, "retries"),
        (lambda: rpc.Executor(1, initializer=3), TypeError, "initializer"),
        (lambda: rpc.Executor(1, max_workers=1), TypeError, "not both"),
        (lambda: rpc.Executor(1).map(abs, [1], chunksize=0), ValueError, "chunksize"),
    ],
)
def test_bad_arguments_are_named(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_tasks_finish_at_exit_in_a_script_with_no_guard(launch):
    script = launch.script("""
        import rpcfast as rpc

        def shout(word):
            print(word.upper())

        pool = rpc.Executor(1)
        pool.submit(shout, "late")
    """)
    assert script.finish() == "LATE\n"


@pytest.mark.parametrize("pool", ["rpc.Executor(1)", "rpc.LocalCluster(1), rpc.Executor()"])
def test_ctrl_c_ends_the_tasks_and_the_program(launch, pool):
    script = launch.script(f"""
        import os, time, rpcfast as rpc

        def slow():
            print("running in", os.getpid())
            time.sleep(600)

        if __name__ == "__main__":
            with {pool} as pool:
                futures = [pool.submit(slow) for _ in range(50)]
                print("running in", os.getpid())
                futures[0].result()
    """)
    pids = [int(script.expect("running in").split()[-1]) for _ in "12"]
    os.killpg(script.pid, signal.SIGINT)
    assert script.finish(-signal.SIGINT).endswith("KeyboardInterrupt\n")
    assert not any(map(is_running, pids))


def test_an_initializer_inherits_the_objects_of_multiprocessing():
    spawn = multiprocessing.get_context("spawn")
    shared = spawn.SimpleQueue(), spawn.Value("i", 1), spawn.RawArray("d", 2)

    def keep(*objects):
        tasks.state["shared"] = objects

    def use():
        messages, number, array = tasks.state["shared"]
        number.value, array[1] = number.value + 1, 0.5
        messages.put("done")

    with rpc.Executor(1, initializer=keep, initargs=shared) as executor:
        executor.submit(use).result()
    assert (shared[0].get(), shared[1].value, list(shared[2])) == ("done", 2, [0, 0.5])
    with pytest.raises(ValueError, match="get_context"):
        rpc.Executor(1, initializer=keep, initargs=[multiprocessing.get_context("fork").Lock()])


def test_joblib_runs_on_it_and_reports_errors():
    joblib = pytest.importorskip("joblib")
    import rpcfast.joblib

    rpcfast.joblib.register()
    with joblib.parallel_config(
        backend="rpcfast", n_jobs=2, initializer=tasks.remember, initargs=[3]
    ):
        assert joblib.Parallel()([joblib.delayed(tasks.recall)()]) == [(3, True)]
        got = joblib.Parallel()(joblib.delayed(lambda n: (n, os.getpid()))(n) for n in range(99))
        with pytest.raises(ValueError, match="negative"):
            joblib.Parallel()(joblib.delayed(time.sleep)(n) for n in (600, -1))
    eventually(lambda: not any(is_running(pid) for pid in {pid for _, pid in got}))
    assert [n for n, _ in got] == list(range(99))
    assert os.getpid() not in {pid for _, pid in got}


def test_a_missing_joblib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "joblib", None)
    monkeypatch.delitem(sys.modules, "rpcfast.joblib", raising=False)
    with pytest.raises(ImportError, match=r"\[joblib\]"):
        import rpcfast.joblib  # noqa: F401
