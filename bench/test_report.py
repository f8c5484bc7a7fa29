"""Reading a profile: key_averages beside torch's, its growth, and the memory of an event."""

import time
import tracemalloc

import pytest

from rpcfast.profiler import profile, record_function

NAMES = [f"op{index}" for index in range(10)]


def fill(prof, scope, count):
    """Record scopes, and return the CPU seconds from the last of them to the rows of sums."""
    with prof:
        for _ in range(count // len(NAMES)):
            for name in NAMES:
                with scope(name):
                    pass
        start = time.process_time()
    counts = {row.key: row.count for row in prof.key_averages()}
    elapsed = time.process_time() - start
    assert counts["op3"] == count // len(NAMES)
    return elapsed


def ours(count):
    return fill(profile(torch_ops=False), record_function, count)


@pytest.mark.parametrize("count", [20_000, 1_000_000])
def test_key_averages(benchmark, count):
    benchmark.group = "key_averages"
    prof = profile(torch_ops=False)
    fill(prof, record_function, count)
    assert len(benchmark.pedantic(prof.key_averages, rounds=10)) == len(NAMES)


def test_key_averages_against_torch():
    torch = pytest.importorskip("torch")
    theirs = min(
        fill(torch.profiler.profile(), torch.profiler.record_function, 20_000) for _ in range(2)
    )
    ratio = theirs / min(ours(20_000) for _ in range(2))
    print(f"key_averages: {ratio:.0f} times as fast as torch's")
    assert ratio >= 50


def test_key_averages_is_linear():
    ratio = min(ours(10_000_000) for _ in range(2)) / min(ours(1_000_000) for _ in range(2))
    print(f"key_averages: 10 million events take {ratio:.1f} times as long as 1 million")
    assert ratio <= 15


@pytest.mark.parametrize("count", [100_000, 115_000, 130_000])
def test_memory_per_scope(count):
    prof = profile(torch_ops=False)
    ours(10)
    tracemalloc.start()
    try:
        fill(prof, record_function, count)
        size = tracemalloc.get_traced_memory()[0] / count
    finally:
        tracemalloc.stop()
    print(f"memory: {size:.1f} bytes per scope, spare room included")
    assert size <= 64
