"""An Executor on the workers of a running group."""

import os
import signal
import threading
import time
from functools import partial

import pool_tasks as tasks
import pytest
from groups import Member, form, local_url
from support import eventually, wait_for_file

import rpcfast as rpc
from rpcfast import monitor
from rpcfast.profiler import profile


class TestOnOneGroup:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def group(cls, base_options):
        options = rpc.Options(
            **base_options, num_worker_threads=1, init_method=local_url(), secret="of this test"
        )
        with rpc.LocalCluster(2, options):
            yield options

    def test_the_default_is_every_other_worker(self):
        with rpc.Executor(initializer=tasks.remember, initargs=[5]) as pool:
            both = {"worker1", "worker2"}
            eventually(lambda: set(pool.map(tasks.worker_name, range(20))) == both)
            assert set(pool.map(tasks.recall, range(20))) == {(5, True)}
        with rpc.Executor([2]) as pool:
            assert set(pool.map(tasks.worker_name, range(20))) == {"worker2"}
            assert pool.submit(rpc.RRef.to_here, rpc.RRef(7)).result() == 7
        with pytest.raises(rpc.RpcError, match="Unknown worker 'nobody'"):
            rpc.Executor(["nobody"])

    def test_two_executors_still_run_one_task_at_a_time(self):
        expected = list(map(tasks.seeded, range(30)))
        with rpc.Executor() as first, rpc.Executor() as second:
            maps = [pool.map(tasks.seeded, range(30)) for pool in (first, second)]
            assert [list(each) for each in maps] == [expected] * 2

    def test_a_worker_that_is_busy_with_a_task_still_serves(self, tmp_path):
        with rpc.Executor([1]) as first, rpc.Executor() as second:
            held = first.submit(wait_for_file, tmp_path / "go", tmp_path / "began")
            eventually((tmp_path / "began").exists)
            assert rpc.rpc_sync(1, abs, (-1,)) == 1
            assert set(second.map(tasks.worker_name, range(9), timeout=20)) == {"worker2"}
            (tmp_path / "go").touch()
        assert held.done()

    @pytest.mark.parametrize("chosen", [None, [1], 1], ids=["others", "itself", "processes"])
    def test_it_works_inside_a_handler(self, chosen):
        assert rpc.rpc_sync(1, tasks.sum_on, (chosen, 10)) == 46

    def test_handlers_may_use_each_others_workers(self):
        calls = [rpc.rpc_async(own, tasks.sum_on, ([3 - own], 10)) for own in (1, 2, 1, 2)]
        assert rpc.futures.wait_all(calls) == [46] * 4

    def test_a_profile_follows_into_tasks(self, tmp_path):
        with rpc.Executor([1]) as pool:
            with profile(all_threads=False, sample_stacks=True) as prof:
                assert list(pool.map(tasks.scoped, [0.1, 0.1])) == ["worker0"] * 2
            pool.submit(tasks.scoped, 0).result()
        scopes = [event for event in prof.events() if event.name.endswith("inside the task")]
        assert [each.cpu_parent.name for each in scopes] == [
            "rpc_async#scoped(worker0 -> worker1)"
        ] * 2
        prof.export_stacks(tmp_path / "stacks")
        assert "worker1;scoped " in (tmp_path / "stacks").read_text()

    def test_stacks_name_the_task(self, group, tmp_path):
        with rpc.Executor([1]) as pool:
            pool.submit(wait_for_file, tmp_path / "go", tmp_path / "began")
            eventually((tmp_path / "began").exists)
            stacks = monitor.stacks(group.init_method, secret=group.secret, timeout=30)
            (tmp_path / "go").touch()
        assert "serving wait_for_file for worker0" in stacks["worker1"]

    def test_context_variables_that_the_initializer_sets_last(self):
        with rpc.Executor([1], initializer=tasks.set_precision, initargs=[3]) as pool:
            assert pool.submit(tasks.third).result() == "0.333"

    def test_each_task_counts_in_the_metrics(self, group):
        with rpc.Executor([1]) as pool:
            assert len(list(pool.map(float, ["1"] * 499 + ["x"], return_exceptions=True))) == 500
        lines = monitor.metrics(group.init_method, secret=group.secret).splitlines()
        counts = {
            line.partition("{")[0]: float(line.split()[-1]) for line in lines if '"float"' in line
        }
        assert counts["rpcfast_calls_served_total"] == 500
        assert counts["rpcfast_calls_failed_total"] == 1

    def test_a_workers_own_folder_is_back_after_a_task(self, tmp_path, monkeypatch):
        before = rpc.rpc_sync(1, os.getcwd)
        monkeypatch.chdir(tmp_path)
        with rpc.Executor([1]) as pool:
            assert pool.submit(os.getcwd).result() == str(tmp_path)
        assert rpc.rpc_sync(1, os.getcwd) == before

    def test_a_worker_on_another_host_takes_chunks(self, tmp_path, monkeypatch):
        monkeypatch.setattr("rpcfast._executor.runner.place", lambda: "elsewhere")
        monkeypatch.chdir(tmp_path)
        texts = ["x" if n % 7 == 3 else n for n in range(100)]
        with rpc.Executor([1]) as pool:
            assert pool.submit(os.getcwd).result() == rpc.rpc_sync(1, os.getcwd)
            results = list(pool.map(int, texts, chunksize=20, return_exceptions=True))
        assert ["x" if type(each) is ValueError else each for each in results] == texts
        assert "on worker 'worker1'" in str(results[10].__cause__)

    @pytest.mark.parametrize("bad", [threading.Lock, tasks.ExitsWhenLoaded])
    def test_a_bad_result_fails_no_other_task_of_its_chunk(self, tmp_path, monkeypatch, bad):
        monkeypatch.setattr("rpcfast._executor.runner.place", lambda: "elsewhere")
        run = partial(tasks.note_and_make, tmp_path / "log")
        with rpc.Executor([1]) as pool:
            results = pool.map(run, range(3), [int, int, bad], chunksize=3)
            assert [next(results), next(results)] == [0, 0]
            with pytest.raises((TypeError, SystemExit)):
                next(results)
        assert (tmp_path / "log").read_text().split() == ["0", "1", "2"]

    def test_own_processes_run_beside_the_group(self):
        with rpc.Executor(1) as pool:
            assert pool.submit(os.getppid).result() == os.getpid()
            assert "RRef cannot travel" in str(pool.submit(id, rpc.RRef(1)).exception())
        assert len(rpc.get_worker_infos()) == 3


def test_a_death_costs_one_task_and_the_last_fails_the_rest(cluster, tmp_path):
    cluster(2)
    with rpc.Executor() as pool:
        futures = [pool.submit(tasks.note_and_crash, tmp_path / "log", n, 9) for n in range(40)]
        assert [n for n, future in enumerate(futures) if future.exception()] == [9]
        (survivor,) = {"worker1", "worker2"} - {futures[9].exception().worker}
        last = pool.submit(os._exit, 1)
        with pytest.raises(rpc.WorkerLost, match="no worker left"):
            list(pool.map(abs, range(5)))
        assert last.exception().worker == survivor


def test_tasks_have_no_time_limit_and_shutdown_waits_for_them(base_options):
    with rpc.LocalCluster(1, rpc.Options(**base_options, rpc_timeout=0.05)):
        pool = rpc.Executor()
        futures = [pool.submit(time.sleep, 0.1) for _ in range(3)]
    assert [future.result(5) for future in futures] == [None] * 3


def test_a_worker_that_joins_takes_work(launch, tmp_path):
    url = local_url()
    driver, first, late = (Member(launch) for _ in range(3))
    form([driver, first], url, elastic=True)
    driver("import pool_tasks as tasks ;; pool = rpc.Executor(retries=1) ;; None")
    driver("held = pool.submit(support.wait_for_file, 'go', 'began') ;; None")
    eventually((tmp_path / "began").exists)
    driver.begin("pool.submit(tasks.worker_name).result()")
    late.join(url, "late").result()
    assert driver.result() == "late"
    os.kill(first.pid, signal.SIGKILL)
    driver.sees("w0", "late")
    (tmp_path / "go").touch()
    assert driver("held.result()") == late.pid
