"""An Executor with processes of its own, held to what ProcessPoolExecutor does."""

import asyncio
import concurrent.futures as cf
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import tracemalloc
from collections import Counter
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pool_tasks as tasks
import pytest
from support import eventually, is_running, wait_for_file

import rpcfast as rpc
from rpcfast._processes import thread_limits
from rpcfast.profiler import profile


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
    held = executor.submit(wait_for_file, folder / "go", folder / "began")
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


def test_arguments_are_captured_as_they_are_read(single, tmp_path):
    def settings():
        config = {}
        for config["n"] in range(300):
            yield config

    held = hold(single, tmp_path)
    futures = [single.submit(dict.get, config, "n") for config in settings()]
    mapped = single.map(dict.get, settings(), itertools.repeat("n"))
    (tmp_path / "go").touch()
    assert [future.result() for future in futures] == list(mapped) == [*range(300)]
    held.result()


def test_no_task_sees_what_another_of_its_batch_did(single, tmp_path, monkeypatch):
    def count(_, seen=[]):  # noqa: B006
        seen.append(1)
        return len(seen)

    def wander(number):
        found = os.getcwd()
        if number % 97 == 96:
            os.chdir("/")
        return found

    assert set(single.map(count, range(2000))) == {1}
    monkeypatch.chdir(tmp_path)
    assert set(single.map(wander, range(2000))) == {str(tmp_path)}


def test_a_task_runs_in_the_folder_of_its_submission(single, tmp_path, monkeypatch):
    held, futures = hold(single, tmp_path), []
    for folder in tmp_path, tmp_path.parent:
        monkeypatch.chdir(folder)
        futures.append(single.submit(os.getcwd))
    (tmp_path / "go").touch()
    assert [each.result() for each in futures] == [str(tmp_path), str(tmp_path.parent)]
    held.result()


def test_a_map_with_a_buffer_reads_only_that_far_ahead(pool):
    source = itertools.count()
    results = pool.map(abs, source, buffersize=8)
    assert list(itertools.islice(results, 100)) == [*range(100)]
    assert next(source) == 108


def test_an_unordered_map_gives_results_as_they_finish(pool, tmp_path):
    results = pool.map(wait_for_file, [tmp_path / "go", tmp_path], ordered=False)
    first = next(results)
    (tmp_path / "go").touch()
    assert list(results) != [first]


@pytest.mark.parametrize("chunksize", [1, 40])
def test_a_map_can_give_errors_as_results(pool, chunksize):
    texts = [threading.Lock() if n == 77 else "x" if n % 50 == 9 else str(n) for n in range(400)]
    results = list(pool.map(int, texts, chunksize=chunksize, return_exceptions=True))
    kinds = [TypeError if n == 77 else ValueError if n % 50 == 9 else n for n in range(400)]
    assert [each if type(each) is int else type(each) for each in results] == kinds


def test_a_task_cannot_end_a_map_by_stop_iteration(pool):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(pool.map(tasks.fail, [StopIteration()]))


def test_a_map_that_nobody_reads_still_runs(single, tmp_path):
    single.map(tasks.note, [tmp_path / "log"] * 3, range(3))
    single.submit(int).result()
    assert (tmp_path / "log").read_text().split() == list("012")


def test_submit_waits_rather_than_copy_without_bound(single, tmp_path, monkeypatch):
    monkeypatch.setattr("rpcfast._executor.tuning.QUEUED_BYTES", 1 << 20)
    held, futures = hold(single, tmp_path), []
    submits = (single.submit(len, np.ones(100_000)) for _ in range(6))
    submitter = threading.Thread(target=lambda: [futures.append(each) for each in submits])
    submitter.start()
    eventually(lambda: len(futures) == 2)
    submitter.join(0.1)
    assert len(futures) == 2
    (tmp_path / "go").touch()
    submitter.join()
    assert [future.result() for future in futures] == [100_000] * 6
    held.result()


def test_tasks_are_profiled_and_know_their_call_and_index(pool):
    with profile() as prof:
        assert set(pool.map(tasks.scoped, [0] * 50)) == {"worker0"}
    counts = Counter(event.name.partition("(")[0] for event in prof.events())
    assert counts == {"rpc_async#scoped": 100}
    assert sum(event.name.endswith("inside the task") for event in prof.events()) == 50
    eventually(lambda: {index for index, _ in pool.map(tasks.index_and_pid, range(99))} == {0, 1})
    assert rpc.worker_index() is None


def test_a_pipe_and_a_tensor_in_shared_memory_stay_shared(single):
    torch = pytest.importorskip("torch")
    ours, theirs = multiprocessing.Pipe()
    layer = torch.nn.Linear(1, 300).share_memory()

    def mark(things, index):
        things["layer"].bias.data[index] = index
        things["pipe"].send(index)

    with ours, theirs:
        results = single.map(mark, [{"layer": layer, "pipe": theirs}] * 300, range(300))
        assert [ours.recv() for _ in results] == layer.bias.tolist() == [*range(300)]


def test_a_crash_in_loading_a_task_costs_one_process(single, tmp_path):
    class Poison:
        def __reduce__(self):
            return tasks.note_and_crash, (tmp_path / "log", 1, 1, 9)

    assert isinstance(single.submit(id, Poison()).exception(), rpc.WorkerLost)
    assert (tmp_path / "log").read_text() == "1\n"


def test_errors_keep_their_class_and_traceback(pool):
    results = pool.map(divmod, [1] * 900, range(-500, 400))
    assert len(list(itertools.islice(results, 500))) == 500
    with pytest.raises(ZeroDivisionError):
        next(results)
    error = pool.submit(tasks.fail, KeyError("k")).exception()
    assert type(error) is KeyError
    assert "in fail" in str(error.__cause__)
    assert pool.submit(sys.exit, 3).exception().code == 3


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
    slow = pool.submit(wait_for_file, tmp_path / "go")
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
            wait_for_file(tmp_path / "go")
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
        (lambda: rpc.Executor(1, task_timeout=0), ValueError, "task_timeout"),
        (lambda: rpc.Executor(1).map(abs, [1], chunksize=0), ValueError, "chunksize"),
        (lambda: rpc.Executor(1).map(abs, [1], buffersize=0), ValueError, "buffersize"),
        (lambda: rpc.Executor(1).interrupt(cf.Future()), TypeError, "Executor.submit"),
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
    with pytest.raises(TypeError, match="get_context"):
        rpc.Executor(1, None, keep, [multiprocessing.get_context("fork").Lock()]).submit(int)
