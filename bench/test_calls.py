"""Calls beside torch, RPyC and bare ZeroMQ. Contenders take turns, and each ratio is a median."""

import statistics

import pytest
from contenders import run

pytest.importorskip("torch")
pytestmark = pytest.mark.timeout(1200)

# The least that each row must reach, in times as fast as torch.
TARGETS = {
    "calls": {
        "small call": 4,
        "small call, p99": 2,
        "small call, profiled": 5,
        "1,000 calls in flight, each": 12,
    },
    "tcp": {"small call": 6, "64 MB tensor": 1.5},
    "references": {"remote + to_here": 3, "method through a proxy": 4},
    "tensors": {"1 KB tensor, there and back": 3, "1 MB tensor": 2.5, "64 MB tensor": 6},
    "training": {"training step": 2},
}
HARD_CASES = ["threads", "many_callers", "crowd", "busy_callee", "sparse", "one_core"]


@pytest.fixture
def compare(benchmark, report):
    """Returns (our seconds, times as fast as the rival), each by row."""

    def measure(scenario, rival, rival_scenario=None, rounds=3):
        pairs = []

        def one_round():
            pairs.append((run("rpcfast", scenario), run(rival, rival_scenario or scenario)))

        benchmark.group = "whole comparisons; their figures follow"
        benchmark.pedantic(one_round, rounds=rounds)
        ours, ratios = {}, {}
        for row in pairs[0][1]:
            ours[row], theirs = (statistics.median(p[side][row] for p in pairs) for side in (0, 1))
            ratios[row] = statistics.median(other[row] / own[row] for own, other in pairs)
            report(
                f"{scenario + ': ' + row:52}{ours[row] * 1e6:11,.1f} us  {rival:>7}"
                f"{theirs * 1e6:11,.1f} us {ratios[row]:7.2f}x"
            )
        benchmark.extra_info.update(seconds=ours, ratios=ratios)
        return ours, ratios

    return measure


@pytest.mark.parametrize("scenario", TARGETS)
def test_beside_torch(compare, scenario):
    ours, ratios = compare(scenario, "torch")
    assert not {row: ratios[row] for row, least in TARGETS[scenario].items() if ratios[row] < least}
    if "640 MB tensor" in ours:
        assert ours["640 MB tensor"] / 10 <= 2 * ours["64 MB tensor"]


def test_encrypted_beside_torchs_plain_tcp(compare):
    assert compare("encrypted", "torch", "tcp")[1]["small call"] > 1


def test_beside_rpyc(compare):
    assert compare("calls", "rpyc")[1]["small call"] >= 1.5


def test_beside_the_floor(compare):
    assert compare("calls", "zeromq")[1]["small call"] > 0.5


@pytest.mark.parametrize("scenario", HARD_CASES)
def test_where_polling_may_lose(compare, scenario):
    assert min(compare(scenario, "torch", rounds=1)[1].values()) > 0.8
