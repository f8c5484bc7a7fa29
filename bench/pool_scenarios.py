"""The Executor and the joblib backend beside the pools that they replace.

A contender is a context manager of a number of workers, or for joblib the name of a backend.
"""

import contextlib
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import joblib
import numpy as np
import psutil
from peer_scenarios import echo
from timing import FORK

import rpcfast as rpc
import rpcfast.joblib


@contextlib.contextmanager
def executor_in_a_group(count):
    with rpc.LocalCluster(count), rpc.Executor() as pool:
        yield pool


def process_pool(count):
    return ProcessPoolExecutor(count, FORK)


def multiprocessing_pool(count):
    return FORK.Pool(count)


def one_task(contender, clock):
    with contender(2) as pool:

        def work():
            return pool.submit(echo, 7).result()

        work()  # which starts a process
        return {
            "One task, submitted and awaited": clock.median(work, 7),
            "The same after a 10 ms pause": clock.median(work, 7, pause=0.01),
        }


def _map(contender, clock, count):
    with contender(2) as pool:
        list(pool.map(time.sleep, [1, 1]))  # so that both processes have started
        return clock.median(lambda: sum(pool.map(echo, range(count))), sum(range(count)))


def long_map(contender, clock):
    return {"`map` of 100,000 tiny tasks": _map(contender, clock, 100_000)}


def map_in_a_group(contender, clock):
    return {"`map` of 3,000 tiny tasks on a group's workers": _map(contender, clock, 3000)}


def _parallel(backend, function, array, count):
    rpcfast.joblib.register()
    jobs = [joblib.delayed(function)(array, index) for index in range(count)]
    return sum(joblib.Parallel(2, backend)(jobs))


def _item(array, index):
    return array[index]


def _total(array, _index):
    return array.sum()


def joblib_jobs(backend, clock):
    array = np.ones(12_500_000)
    seconds = clock.median(lambda: _parallel(backend, _item, array, 200), 200)
    return {"200 joblib jobs on one 100 MB array": seconds}


def joblib_memory(backend):
    """The peak of all its processes, in bytes, for six jobs on 200 MB. Shared pages count once."""
    own, samples, ended = psutil.Process(), [], threading.Event()

    def sample():
        while not ended.wait(0.005):
            total = 0
            for process in own, *own.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    total += process.memory_full_info().pss
            samples.append(total)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        assert _parallel(backend, _total, np.ones(25_000_000), 6) == 6 * 25_000_000
    finally:
        ended.set()
        sampler.join()
    return max(samples)
