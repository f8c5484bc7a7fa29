"""`barrier` and `all_gather`."""

import random
import threading
import time

import pytest

import rpcfast as rpc
from rpcfast._rpc.agent import current_agent
from rpcfast.futures import fork, wait_all


def test_all_gather_and_barrier(workers):
    for round_ in range(3):
        others = [rpc.rpc_async(rank, rpc.all_gather, ((round_, rank),)) for rank in (1, 2)]
        expected = {f"worker{rank}": (round_, rank) for rank in range(3)}
        assert [rpc.all_gather((round_, 0)), *wait_all(others)] == [expected] * 3
    pair = [rpc.rpc_async(rank, rpc.barrier, (["worker2", "worker1"],)) for rank in (1, 2)]
    assert wait_all(pair) == [None, None]
    with pytest.raises(ValueError, match="not among"):
        rpc.barrier(workers)


def test_a_barrier_that_timed_out_does_not_count_later(workers):
    with pytest.raises(rpc.CallTimeout, match=r"waited for worker0 after 0\.05 s"):
        rpc.rpc_sync(1, rpc.all_gather, ("stale", [0, 1], 0.05))
    ours = fork(rpc.all_gather, "ours", [0, 1])
    assert rpc.rpc_sync(1, rpc.all_gather, ("fresh", [0, 1]))["worker1"] == "fresh"
    assert ours.wait() == {"worker0": "ours", "worker1": "fresh"}


def gather_or_none(value, delay, timeout):
    time.sleep(delay)
    try:
        return rpc.all_gather(value, [0, 1], timeout)
    except rpc.CallTimeout:
        return None


def test_a_round_at_the_edge_of_a_timeout_counts_for_all_or_for_none(workers):
    generator = random.Random(0)
    for round_ in range(100):
        theirs = rpc.rpc_async(1, gather_or_none, (round_, 0, 0.003))
        ours = gather_or_none(round_, generator.uniform(0.002, 0.005), 0.003)
        assert ours == theirs.wait()
        assert ours in (None, {"worker0": round_, "worker1": round_})


def test_an_arrival_withdrawn_while_the_leader_stalls_does_not_count(workers):
    stall = threading.Event()
    current_agent().control.post(stall.wait)
    try:
        with pytest.raises(rpc.CallTimeout, match="gave no reply"):
            rpc.rpc_sync(1, rpc.all_gather, ("stale", [0, 1], 0.05))
        ours = fork(rpc.all_gather, "ours", [0, 1])
        with pytest.raises(rpc.CallTimeout):
            ours.wait(0.1)
    finally:
        stall.set()
    expected = {"worker0": "ours", "worker1": "fresh"}
    assert rpc.rpc_sync(1, rpc.all_gather, ("fresh", [0, 1])) == ours.wait() == expected


def test_a_short_timeout_leaves_a_longer_one_running(workers):
    patient = rpc.rpc_async(2, rpc.barrier, ([0, 2], 0.3))
    with pytest.raises(rpc.CallTimeout, match=r"waited for worker1 after 0\.01 s"):
        rpc.barrier([0, 1], 0.01)
    with pytest.raises(rpc.CallTimeout, match=r"waited for worker0 after 0\.3 s"):
        patient.wait()
