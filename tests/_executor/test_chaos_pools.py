"""Sweeps that finish, with every result right, while their workers keep being killed."""

import contextlib
import itertools
import os
import random
import signal

import pytest
from pool_tasks import trial
from support import TESTS

import rpcfast as rpc


@pytest.fixture
def kills(request):
    return 150 if request.config.getoption("--long") else 3


def sweep(pool, kills, size, kill_one):
    """Run rounds of trials, and kill a worker at a random place in each."""
    chance, seeds = random.Random(0), itertools.count()
    for _ in range(kills):
        mapped, submitted = (list(itertools.islice(seeds, size)) for _ in "12")
        results = pool.map(trial, mapped)
        futures = [pool.submit(trial, seed) for seed in submitted]
        results = itertools.chain(results, (future.result() for future in futures))
        fatal = chance.choice(mapped)
        for seed, (value, pid) in zip(mapped + submitted, results, strict=True):
            assert value == trial(seed)[0]
            if seed == fatal:
                kill_one(chance, pid)


def test_on_its_own_processes(kills):
    def kill_one(_chance, pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    with rpc.Executor(2, retries=kills) as pool:
        sweep(pool, kills, 400, kill_one)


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

    with cluster, rpc.Executor(retries=kills) as pool:
        table = rpc.start_service("table", dict, kwargs={"answer": 42}, restarts=2 * kills)
        sweep(pool, kills, 50, kill_one)


def test_the_example(launch):
    output = launch.script(TESTS.parent / "examples" / "sweep.py").finish(seconds=90)
    assert "60/60" in output
    assert "60 trials on the board, which was rebuilt from its checkpoint" in output
    assert "Traceback" not in output
