"""The work that is timed beside `peers`. Each scenario returns seconds by row."""

import asyncio
import os
import statistics
import time
from dataclasses import dataclass

import numpy as np
from timing import start


@dataclass
class Result:
    prompt: str
    reward: float


def echo(value):
    return value


async def echo_async(value):
    return value


def compute(seconds):
    """Counted in processor time, so that whoever takes the core away makes it last longer."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return seconds


def environment_step(action):
    compute(20e-6)
    return np.full(17, action, np.float32), 0.5, False, {"steps": 1}


def touch_each_page(weights):
    return int(sum(layer[::1024].sum() for layer in weights.values()))


def words(count):
    return (f"word{index}" for index in range(count))


def one_server(contender, clock):
    array, results = np.ones(4096), [Result(f"prompt {n}", n / 3) for n in range(10)]
    with contender(1) as servers:
        call = servers.call
        return {
            "Small call": clock.median(lambda: call(echo, 7), 7),
            "32 KB array, echoed": clock.median(
                lambda: call(echo, array), lambda back: np.array_equal(back, array)
            ),
            "Ten dataclasses, echoed": clock.median(lambda: call(echo, results), results),
            "Call that computes for 100 µs": clock.median(lambda: call(compute, 1e-4), 1e-4),
            "Call that computes for 2 ms": clock.median(lambda: call(compute, 2e-3), 2e-3),
            "Small call after a 10 ms pause": clock.median(lambda: call(echo, 7), 7, pause=0.01),
        }


def awaited(contender, clock):
    """Each piece of work is many calls, so that starting the loop does not count."""

    async def calls():
        return [await servers.awaited(echo_async, 7) for _ in range(200)]

    with contender(1) as servers, asyncio.Runner() as runner:
        seconds = clock.median(lambda: runner.run(calls()), [7] * 200)
    return {"`await` of an `async def` handler": seconds / 200}


def busy_host(contender, clock):
    """The mean, since the median hides the stalls."""
    with contender(1) as servers:
        servers.call(echo, 7)
        for _ in os.sched_getaffinity(0):
            start(compute, 60)
        times = clock.times(lambda: servers.call(echo, 7), 7, longer=2)
    return {"Small call on a busy host, mean": statistics.mean(times)}


def four_servers(contender, clock):
    weights = {f"layer{index}": np.ones(1 << 18, np.float32) for index in range(16)}
    with contender(4) as servers:
        return {
            "Four environments, one step": clock.median(
                lambda: servers.each(environment_step, 3),
                lambda steps: [step[0][0] for step in steps] == [3] * 4,
            ),
            "16 MB of weights to four workers": clock.median(
                lambda: servers.each(touch_each_page, weights), [4096] * 4
            ),
        }


def stream(contender, clock):
    expected = list(words(2000))
    with contender(1) as servers:

        def each_item(ahead):
            return clock.median(lambda: servers.items(words, 2000, ahead), expected) / 2000

        return {f"Streamed item, `ahead={ahead}`": each_item(ahead) for ahead in (16, 256)}


def pool(contender, clock):
    tasks = list(range(1000))
    with contender(2) as executor:
        seconds = clock.median(lambda: list(executor.map(echo, tasks)), tasks)
    return {"Small task of `Executor.map`": seconds / len(tasks)}
