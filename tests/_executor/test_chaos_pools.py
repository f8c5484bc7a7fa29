"""Sweeps that finish, with every result right, while workers die and tasks are stopped."""

import contextlib
import itertools
import os
import random
import signal
from functools import partial

import pytest
from pool_tasks import trial, trial_or_hang
from support import TESTS

import rpcfast as rpc

STOPPED = rpc.CallCancelled, rpc.CallTimeout
# The initializer imports the trials, which on a busy host could take up their time limit.
SETTINGS = {"task_timeout": 1, "initializer": trial, "initargs": [1]}


@pytest.fixture
def kills(request):
    return 150 if request.config.getoption("--long") else 3


def sweep(pool, kills, size, kill_one):
    """Run rounds of trials, with faults at random places in each.

    A worker is killed, a trial hangs until its time limit, another until it is interrupted, and a
    few are interrupted whatever they are doing. Now and then a trial will not stop.
    """
    chance, seeds = random.Random(0), itertools.count()
    for number in range(kills):
        mapped, submitted = (list(itertools.islice(seeds, size)) for _ in "12")
        fatal, hung = chance.sample(range(size), 2)
        mapped[hung] = submitted[hung] = None
        task = partial(trial_or_hang, stubborn=number % 10 == 9)
        results = pool.map(task, mapped, return_exceptions=True)
        futures = [pool.submit(task, seed) for seed in submitted]
        for index, (seed, result) in enumerate(zip(mapped, results, strict=True)):
            if seed is None:
                assert type(result) is rpc.CallTimeout
                continue
            assert result[0] == trial(seed)[0]
            if index == fatal:
                kill_one(chance, result[1])
        interrupted = {hung, *chance.sample(range(size), 5)}
        for index, (seed, future) in enumerate(zip(submitted, futures, strict=True)):
            if index in interrupted:
                pool.interrupt(future)
                if future.cancelled() or type(future.exception()) in STOPPED:
                    continue
            assert future.result()[0] == trial(seed)[0]


@pytest.mark.timeout(900)
def test_on_its_own_processes(kills):
    def kill_one(_chance, pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    with rpc.Executor(2, retries=kills, **SETTINGS) as pool:
        sweep(pool, kills, 400, kill_one)


@pytest.mark.timeout(900)
def test_on_a_cluster_that_also_has_a_service(kills, base_options):
    cluster = rpc.LocalCluster(2, rpc.Options(**base_options), restarts=kills)

    def kill_one(chance, _pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(cluster.pid(chance.randint(1, 2)), signal.SIGKILL)
        for _ in range(3):  # a call may be in flight, and the next owner may be dead too
            with contextlib.suppress(rpc.WorkerLost):
                assert table.rpc_sync().get("answer") == 42
                return
        pytest.fail("The service did not come back.")

    with cluster, rpc.Executor(retries=kills, **SETTINGS) as pool:
        table = rpc.start_service("table", dict, kwargs={"answer": 42}, restarts=2 * kills)
        sweep(pool, kills, 50, kill_one)


def test_the_example(launch):
    output = launch.script(TESTS.parent / "examples" / "sweep.py").finish(seconds=90)
    assert "60/60" in output
    assert "60 trials on the board, which was rebuilt from its checkpoint" in output
    assert "Traceback" not in output
