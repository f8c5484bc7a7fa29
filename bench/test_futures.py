"""Futures beside torch's."""

import timeit

import pytest

from rpcfast.futures import Future

torch = pytest.importorskip("torch")

LOOPS = 5000
KINDS = {"rpcfast": Future, "torch": torch.futures.Future}
WORK = {
    "set and wait": ("future = Future(); future.set_result(1); future.wait()", 10),
    "then": ("future = Future(); child = future.then(step); future.set_result(1); child.wait()", 8),
}


def timer(contender, work):
    return timeit.Timer(WORK[work][0], globals={"Future": KINDS[contender], "step": lambda _: 1})


@pytest.mark.parametrize("contender", KINDS)
@pytest.mark.parametrize("work", WORK)
def test_future(benchmark, work, contender):
    benchmark.group = f"{LOOPS} futures, {work}"
    benchmark.pedantic(timer(contender, work).timeit, (LOOPS,), rounds=10, warmup_rounds=1)


@pytest.mark.parametrize("work", WORK)
def test_target(work, report):
    ours, theirs = (min(timer(each, work).repeat(15, LOOPS)) / LOOPS for each in KINDS)
    report(
        f"future, {work}: {ours * 1e9:.0f} ns, torch {theirs * 1e9:.0f} ns, {theirs / ours:.1f}x"
    )
    assert theirs / ours >= WORK[work][1]
