"""record_function beside torch's, public and private, idle and recording."""

import contextlib
import timeit

import pytest

from rpcfast.profiler import profile, record_function

torch = pytest.importorskip("torch")

LOOPS = 2000
SCOPES = {
    "rpcfast": record_function,
    "torch": torch.profiler.record_function,
    "torch_fast": torch._C._profiler._RecordFunctionFast,
}


def session(contender, state):
    if state == "idle":
        return contextlib.nullcontext()
    return profile(torch_ops=False) if contender == "rpcfast" else torch.profiler.profile()


def timer(contender):
    return timeit.Timer("with scope('a'): pass", globals={"scope": SCOPES[contender]})


@pytest.mark.parametrize("contender", SCOPES)
@pytest.mark.parametrize("state", ["idle", "recording"])
def test_scope(benchmark, state, contender):
    benchmark.group = f"{LOOPS} scopes, {state}"
    with session(contender, state):
        benchmark.pedantic(timer(contender).timeit, (LOOPS,), rounds=10, warmup_rounds=1)


@pytest.mark.parametrize(
    ("state", "targets"),
    [("idle", {"torch": 25, "torch_fast": 1}), ("recording", {"torch": 15, "torch_fast": 2})],
)
def test_targets(state, targets):
    best = dict.fromkeys(SCOPES, float("inf"))
    for _ in range(3):
        for contender in SCOPES:
            with session(contender, state):
                best[contender] = min(best[contender], *timer(contender).repeat(4, LOOPS))
    ratios = {contender: best[contender] / best["rpcfast"] for contender in targets}
    print(f"scope, {state}: times as fast as", {key: round(ratios[key], 1) for key in ratios})
    assert all(ratios[contender] >= target for contender, target in targets.items()), ratios
