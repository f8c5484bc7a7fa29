"""The joblib backend, held to loky's answers."""

import gc
import os
import sys
import time

import numpy as np
import pool_tasks as tasks
import pytest

joblib = pytest.importorskip("joblib")
Parallel, delayed = joblib.Parallel, joblib.delayed


@pytest.fixture(scope="module", autouse=True)
def backend():
    import rpcfast.joblib

    rpcfast.joblib.register()
    settings = {"initializer": tasks.remember, "initargs": [3], "inner_max_num_threads": 3}
    with joblib.parallel_config(backend="rpcfast", n_jobs=2, **settings):
        yield
    rpcfast.joblib._latest._timer.cancel()
    rpcfast.joblib._latest._kept[1].shutdown()
    rpcfast.joblib._latest._kept = None
    gc.collect()


def pids(**settings):
    return set(Parallel(**settings)(delayed(os.getpid)() for _ in range(8)))


def test_the_settings_reach_the_processes():
    jobs = delayed(tasks.recall)(), delayed(os.getenv)("OMP_NUM_THREADS")
    assert Parallel()(jobs) == [(3, True), "3"]


def test_processes_last_and_one_job_runs_here():
    seen = pids() | pids()
    assert pids(n_jobs=1) == {os.getpid()}
    assert len(seen | pids() | pids()) <= 2


def test_a_failure_stops_its_own_jobs_and_no_others():
    others = Parallel(return_as="generator")(delayed(tasks.seeded)(n) for n in range(50))
    got = [next(others)]
    with pytest.raises(ValueError, match="negative"):
        Parallel(batch_size=1)(delayed(time.sleep)(n) for n in (-1, 600, 600, 600))
    assert got + list(others) == list(map(tasks.seeded, range(50)))


def fill(view, value):
    view[...] = value
    view.flush()


def test_writes_to_a_memmap_reach_its_file(tmp_path):
    out = np.memmap(tmp_path / "out", "i4", "w+", offset=12, shape=(3, 4))
    Parallel()(delayed(fill)(out[::-1, column], [column, 5, 6]) for column in range(4))
    assert out.tolist() == [[6] * 4, [5] * 4, [0, 1, 2, 3]]
    private = np.memmap(tmp_path / "out", "i4", "c")
    private[0] = 9
    assert Parallel()([delayed(max)(private)]) == [9]


def test_writes_to_a_memmap_that_is_a_global_reach_its_file(tmp_path):
    cell = {"__name__": "__main__", "out": np.memmap(tmp_path / "out", "i4", "w+", shape=3)}
    exec("def note(index): out[index] = index + 1", cell)
    Parallel()(delayed(cell["note"])(index) for index in range(3))
    assert cell["out"].tolist() == [1, 2, 3]


def bump(array):
    if array.flags.writeable:
        array[0] += 1
    return array.flags.writeable, int(array[0])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (False, 0)),
        ({"mmap_mode": "c"}, (True, 1)),
        ({"max_nbytes": None}, (True, 1)),
        ({"max_nbytes": "10M"}, (True, 1)),
    ],
    ids=str,
)
def test_a_large_array_is_shared_as_the_settings_say(settings, expected):
    array = np.zeros(200_000)
    with Parallel(batch_size=1, **settings) as parallel:
        for base in 0, 10:
            array[0] = base
            found = parallel(delayed(bump)(array) for _ in range(4))
            assert {(writeable, first - base) for writeable, first in found} == {expected}
            assert array[0] == base


def test_a_missing_joblib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "joblib", None)
    monkeypatch.delitem(sys.modules, "rpcfast.joblib", raising=False)
    with pytest.raises(ImportError, match=r"\[joblib\]"):
        import rpcfast.joblib  # noqa: F401
