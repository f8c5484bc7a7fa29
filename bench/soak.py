"""Millions of mixed calls under an always-on profile.

It fails if memory, objects, threads, descriptors or RRefs grow, or cost outgrows the work.
"""

import argparse
import asyncio
import contextlib
import gc
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import psutil
import torch

import rpcfast as rpc
from rpcfast.futures import wait_all
from rpcfast.profiler import profile, record_function

CHECKPOINTS = 10
RANKS = 3
GROWTH = {"memory in MB": 24, "objects": 5000, "threads": 8, "descriptors": 8, "RRefs": 200}
RELEASE_SECONDS = 20  # dropped code is taken back, and idle threads end, after a while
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
        "objects": len(gc.get_objects()),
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


def redefined_functions(worker, count):
    """As a notebook's cell that is edited and run again."""
    for number in range(count):
        exec(f"table = [{number}] * 100\ndef edited(): return table[-1] + {number}", globals())
        expect(rpc.rpc_sync(worker, globals()["edited"]), 2 * number)


def redefined_classes(worker, count):
    for number in range(count):
        exec(f"class Edited:\n def number(self): return {number}", globals())
        expect(rpc.rpc_sync(worker, echo, (globals()["Edited"](),)).number(), number)


def registered_subclasses(worker, count):
    """Each of them reaches all the others, through their base."""

    class Base:
        registry = []  # noqa: RUF012

        def __init_subclass__(cls):
            cls.registry.append(cls)

    instances = [type("Plugin", (Base,), {"number": number})() for number in range(count)]
    expect(rpc.rpc_sync(worker, add_numbers, (instances,)), count * (count - 1) // 2)


def add_numbers(instances):
    return sum(each.number for each in instances)


def shared_values(worker, count):
    for number in range(count):
        expect(rpc.rpc_sync(worker, np.max, (rpc.share(np.full(10_000, number)),)), number)


def stopped_tasks(executor, count):
    for _ in range(count):
        task = executor.submit(time.sleep, 600)
        while not task.running():
            time.sleep(0.001)
        executor.interrupt(task)
        expect(type(task.exception()), rpc.CallCancelled)


def updates(service, count):
    for _ in range(count):
        service.update(Store)
        service.rpc_sync().put(1)


def visit(url, secret, count):
    for number in range(count):
        with rpc.connect(url, secret=secret):
            rpc.lookup("store").rpc_sync().put(number)
            expect(rpc.remote(1, echo, (number,)).to_here(), number)


def clients(run_visits, count):
    run_visits(count).result()


def usage_of_all():
    return [rpc.rpc_sync(rank, usage) for rank in range(RANKS)]


def growth(before, after, label):
    for rank, (first, last) in enumerate(zip(before, after, strict=True)):
        for key, allowance in GROWTH.items():
            if last[key] - first[key] > allowance:
                yield f"{label}: {key} of rank {rank}: {first[key]} -> {last[key]}"


def check_growth(workers, executor, service, run_visits, rounds):
    """Each round makes about a thousand calls."""
    history, start = [], time.monotonic()
    for checkpoint in range(1, CHECKPOINTS + 1):
        for number in range(rounds):
            calls_and_references(*workers)
            streams_and_interrupts(workers[1])
            batched_items(workers[0], 20)
            tasks(executor, 40)
            for work in redefined_functions, redefined_classes, shared_values:
                work(workers[0], 2)
            if number % 10 == 0:
                stopped_tasks(executor, 1)
                updates(service, 1)
                clients(run_visits, 1)
            rpc.lookup("store").rpc_sync().put(number)
            expect(list(service.stream().repeat(2)), [number] * 2)
        history.append(usage_of_all())
        figures = {key: [each[key] for each in history[-1]] for key in GROWTH}
        print(f"{checkpoint * rounds * 1000:>11,} {time.monotonic() - start:4.0f} s", figures)
    return list(growth(history[0], history[-1], "mixed calls"))


def cpu_seconds():
    return sum(rpc.rpc_sync(rank, time.process_time) for rank in range(RANKS))


def check_scaling(work, target, count):
    def cost(count):
        start = cpu_seconds()
        work(target, count)
        return cpu_seconds() - start

    few, many = statistics.median(cost(count) for _ in range(3)), cost(10 * count)
    before = usage_of_all()  # only now, since the allocator keeps the memory of a first peak
    many, deadline = min(many, cost(10 * count)), time.monotonic() + RELEASE_SECONDS
    while left := list(growth(before, after := usage_of_all(), work.__name__)):
        if time.monotonic() > deadline:
            break
        time.sleep(1)
    line = f"{work.__name__}: {count:,} take {few:.3f} CPU s, ten times as many {many / few:.1f}x"
    kept = {key: sum(b[key] - a[key] for a, b in zip(before, after, strict=True)) for key in GROWTH}
    print(line, "and leave", kept, flush=True)
    return left + [line] * (many > TENFOLD_COST * few)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000)
    rounds = max(1, parser.parse_args().calls // 1000 // CHECKPOINTS)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        url, secret = f"file://{folder}/group", os.urandom(16).hex()
        options = rpc.Options(init_method=url, secret=secret)
        workers = stack.enter_context(rpc.LocalCluster(RANKS - 1, options))
        executor = stack.enter_context(rpc.Executor(workers))
        outsider = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        run_visits = partial(outsider.submit, visit, url, secret)
        service = rpc.start_service("store", Store, on=workers[1])
        rpc.rpc_sync(workers[1], silence_warnings)
        with profile(aggregate=True, torch_ops=False):
            failures = check_growth(workers, executor, service, run_visits, rounds)
        for case in [
            (tasks, executor, 10_000),
            (submitted_tasks, executor, 5_000),
            (stopped_tasks, executor, 50),
            (open_streams, workers[0], 200),
            (streamed_items, workers[0], 20_000),
            (batched_items, workers[0], 10_000),
            (redefined_functions, workers[0], 200),
            (redefined_classes, workers[0], 100),
            (registered_subclasses, workers[0], 30),
            (shared_values, workers[0], 100),
            (updates, service, 20),
            (clients, run_visits, 20),
        ]:
            failures += check_scaling(*case)
    return "\n".join(failures) or None


if __name__ == "__main__":
    sys.exit(main())
