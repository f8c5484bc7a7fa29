"""Reading a profile: the growth of key_averages, and the memory of an event."""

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


def test_key_averages_is_linear():
    ratio = min(ours(3_000_000) for _ in range(2)) / min(ours(300_000) for _ in range(2))
    print(f"key_averages: ten times the events take {ratio:.1f} times as long")
    assert ratio <= 20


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
