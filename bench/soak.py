"""Millions of mixed calls under an always-on profile.

It fails if memory, threads, descriptors or RRefs grow, or if cost grows faster than the work.
"""

import argparse
import asyncio
import gc
import logging
import sys
import time
import timeit

import numpy as np
import psutil
import torch

import rpcfast as rpc
from rpcfast.futures import wait_all
from rpcfast.profiler import profile, record_function

CHECKPOINTS = 10
GROWTH = {"memory in MB": 24, "threads": 8, "descriptors": 8, "RRefs": 200}
TENFOLD_COST = 20  # quadratic work would cost a hundred times as much


class Store:
    def put(self, value):
        with record_function("put"):
            self.value = value

    def repeat(self, count):
        yield from [self.value] * count


def echo(value):
    return value


async def echo_later(value):
    return value


def fail(value):
    raise KeyError(value)


def numbers(count):
    yield from range(count)


async def numbers_later(count):
    for number in range(count):
        yield number


@rpc.functions.batched(max_size=8, max_wait=0.001)
def doubled(items):
    return [2 * item for item in items]


async def forever():
    await asyncio.Event().wait()


def silence_warnings():
    logging.getLogger("rpcfast").setLevel(logging.ERROR)


def usage():
    gc.collect()
    process, info = psutil.Process(), rpc.debug_info()
    memory = process.memory_info()
    return {
        "memory in MB": (memory.rss - memory.shared) >> 20,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "RRefs": info["num_owner_rrefs"] + info["num_user_rrefs"],
    }


def expect(result, expected):
    if result != expected:
        raise AssertionError(f"expected {expected!r:.200}, but got {result!r:.200}")


def calls_and_references(here, there):
    small, large = torch.ones(64), np.ones(1 << 16)
    pending = [rpc.rpc_async(here, echo, (i,)) for i in range(800)]
    pending += [rpc.rpc_async(there, echo, (small,)) for _ in range(20)]
    pending += [rpc.rpc_async(there, echo_later, (i,)).then(lambda f: f.value()) for i in range(9)]
    expect(wait_all(pending)[:800], list(range(800)))
    for _ in range(10):
        store = rpc.remote(here, Store)
        store.rpc_sync().put(small)
        rpc.rpc_sync(there, rpc.RRef.to_here, (store,))
        rpc.rpc_sync(here, echo, (rpc.RRef(small),))
        expect(rpc.rpc_sync(there, echo, ("text",)), "text")
        rpc.rpc_sync(here, echo, (large,))
    expect(len(list(store.stream().repeat(5))), 5)
    expect(wait_all(rpc.broadcast([here, there], len, (large,))), [len(large)] * 2)
    expect(type(rpc.rpc_async(there, fail, (1,)).exception()), KeyError)


def streams_and_interrupts(worker):
    for generator in numbers, numbers_later:
        expect(list(rpc.stream(worker, generator, (20,))), list(range(20)))
        expect(next(rpc.stream(worker, generator, (1000,))), 0)  # and it is dropped halfway
    call = rpc.rpc_async(worker, forever)
    call.interrupt()
    expect(type(call.exception()), rpc.CallCancelled)


def batched_items(worker, count):
    calls = [rpc.rpc_async(worker, doubled, (item,)) for item in range(count)]
    expect(sum(wait_all(calls)), count * (count - 1))


def tasks(executor, count):
    expect(list(executor.map(echo, range(count))), list(range(count)))


def submitted_tasks(executor, count):
    futures = [executor.submit(echo, number) for number in range(count)]
    expect([future.result() for future in futures], list(range(count)))


def open_streams(worker, count):
    streams = [rpc.stream(worker, numbers, (4,), ahead=1) for _ in range(count)]
    expect([sum(stream) for stream in streams], [6] * count)


def streamed_items(worker, count):
    expect(sum(1 for _ in rpc.stream(worker, numbers, (count,))), count)


def check_growth(workers, executor, rounds):
    """Each round makes about a thousand calls."""
    history, start = [], time.monotonic()
    service = rpc.start_service("store", Store, on=workers[1])
    for checkpoint in range(1, CHECKPOINTS + 1):
        for number in range(rounds):
            calls_and_references(*workers)
            streams_and_interrupts(workers[1])
            batched_items(workers[0], 20)
            tasks(executor, 40)
            rpc.lookup("store").rpc_sync().put(number)
            expect(list(service.stream().repeat(2)), [number] * 2)
        history.append([rpc.rpc_sync(rank, usage) for rank in range(3)])
        figures = {key: [each[key] for each in history[-1]] for key in GROWTH}
        print(f"{checkpoint * rounds * 1000:>11,} {time.monotonic() - start:4.0f} s", figures)
    for rank, (first, last) in enumerate(zip(history[0], history[-1], strict=True)):
        for key, allowance in GROWTH.items():
            if last[key] - first[key] > allowance:
                yield f"{key} of rank {rank}: {first[key]} -> {last[key]}"


def check_scaling(work, target, count):
    def seconds(count):
        return min(timeit.repeat(lambda: work(target, count), "gc.enable()", number=1, repeat=3))

    few, many = seconds(count), seconds(10 * count)
    line = f"{work.__name__}: {count:,} take {few:.3f} s, and ten times as many {many / few:.1f}x"
    print(line, flush=True)
    return [line] if many > TENFOLD_COST * few else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000)
    rounds = max(1, parser.parse_args().calls // 1000 // CHECKPOINTS)
    with rpc.LocalCluster(2) as workers, rpc.Executor(workers) as executor:
        rpc.rpc_sync(workers[1], silence_warnings)
        with profile(aggregate=True, torch_ops=False):
            failures = list(check_growth(workers, executor, rounds))
        failures += check_scaling(tasks, executor, 10_000)
        failures += check_scaling(submitted_tasks, executor, 5_000)
        failures += check_scaling(open_streams, workers[0], 1_000)
        failures += check_scaling(streamed_items, workers[0], 20_000)
        failures += check_scaling(batched_items, workers[0], 10_000)
    return "\n".join(failures) or None


if __name__ == "__main__":
    sys.exit(main())
