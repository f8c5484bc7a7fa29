"""The work that is timed. Each scenario runs on worker w0 and returns seconds by row."""

import statistics
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from contenders import load, median, timings


class Scenario(NamedTuple):
    work: Callable
    size: int = 2
    link: str = "default"
    cores: int = 0  # all


def echo(value):
    return value


def last_element(tensor):
    return tensor[-1].item()


class Tally:
    count = 0

    def add(self):
        self.count += 1
        return self.count


def small_call(lib, to="w1"):
    return lambda: lib.rpc.rpc_sync(to, echo, args=(7,))


def calls(lib):
    def thousand():
        lib.futures.wait_all([lib.rpc.rpc_async("w1", echo, args=(i,)) for i in range(1000)])

    times = timings(small_call(lib), 3000)
    figures = {"small call": statistics.median(times), "small call, p99": times[2970]}
    figures["1,000 calls in flight, each"] = median(thousand, 11) / 1000
    with lib.profiler.profile(**({} if lib.name == "torch" else {"torch_ops": False})):
        figures["small call, profiled"] = median(small_call(lib), 1000)
    return figures


def over_tcp(lib):
    return {"small call": median(small_call(lib), 2000), "64 MB tensor": one_way(lib, 64, 11)}


def references(lib):
    tally = lib.rpc.remote("w1", Tally)
    return {
        "remote + to_here": median(lambda: lib.rpc.remote("w1", echo, args=(7,)).to_here(), 1000),
        "method through a proxy": median(lambda: tally.rpc_sync().add(), 1000),
    }


def one_way(lib, megabytes, count):
    tensor = torch.ones(megabytes << 18)
    return median(lambda: lib.rpc.rpc_sync("w1", last_element, args=(tensor,)), count)


def tensors(lib):
    small, source, target = torch.ones(256), bytearray(b"x") * (64 << 20), bytearray(64 << 20)
    return {
        "1 KB tensor, there and back": median(
            lambda: lib.rpc.rpc_sync("w1", echo, args=(small,)), 1000
        ),
        "1 MB tensor": one_way(lib, 1, 200),
        "64 MB tensor": one_way(lib, 64, 15),
        "640 MB tensor": one_way(lib, 640, 3),
        "64 MB memory copy": median(
            lambda: memoryview(target).__setitem__(slice(None), source), 15
        ),
    }


def training(lib):
    near = torch.nn.Linear(64, 64)
    far = lib.nn.RemoteModule("w1/cpu", torch.nn.Linear, args=(64, 64))
    parameters = [*far.remote_parameters(), *map(lib.rpc.RRef, near.parameters())]
    optimizer = lib.optim.DistributedOptimizer(torch.optim.SGD, parameters, lr=0.05)
    batch = torch.randn(32, 64)

    def step():
        with lib.autograd.context() as context:
            lib.autograd.backward(context, [far.forward(near(batch)).square().mean()])
            optimizer.step(context)

    return {"training step": median(step, 300)}


# Where polling may lose.


def repeat(work, count):
    for _ in range(count):
        work()


def threads(lib):
    def all_together():
        group = [threading.Thread(target=repeat, args=(small_call(lib), 100)) for _ in range(16)]
        for thread in group:
            thread.start()
        for thread in group:
            thread.join()

    return {"16 calling threads, each call": median(all_together, 5) / 1600}


def call_many_times(library, to, count):
    repeat(small_call(load(library), to), count)


def each_call(lib, targets, count):
    def round_():
        lib.futures.wait_all(
            [
                lib.rpc.rpc_async(caller, call_many_times, args=(lib.name, callee, count))
                for caller, callee in targets.items()
            ]
        )

    return median(round_, 3) / count / len(targets)


def many_callers(lib):
    targets = {f"w{rank}": "w0" for rank in range(1, 9)}
    return {"8 callers on one server, each call": each_call(lib, targets, 100)}


def crowd(lib):
    targets = {f"w{rank}": f"w{(rank + 1) % 6}" for rank in range(6)}
    return {"6 workers in a ring, each call": each_call(lib, targets, 100)}


def compute(loops):
    return sum(i * i for i in range(loops))


BUSY = threading.Event()


def stay_busy():
    """Returns how long a millisecond of its own processor time took."""
    BUSY.set()
    wall, own = time.perf_counter(), time.thread_time()
    while BUSY.is_set():
        compute(20_000)
    return (time.perf_counter() - wall) / (time.thread_time() - own) / 1000


def relax():
    BUSY.clear()


def busy_callee(lib):
    busy = lib.rpc.rpc_async("w1", stay_busy)
    seconds = median(small_call(lib), 150)
    lib.rpc.rpc_sync("w1", relax)
    return {"call to a CPU-bound callee": seconds, "1 ms of that callee's own work": busy.wait()}


def sparse(lib):
    def processor_time():
        return time.process_time() + lib.rpc.rpc_sync("w1", time.process_time)

    before = processor_time()
    seconds = median(small_call(lib), 200, pause=0.01)
    return {
        "a call every 10 ms": seconds,
        "processor time for it, both sides": (processor_time() - before) / 220,
    }


def one_core(lib):
    figures = {"small call on one core": median(small_call(lib), 300)}
    figures["CPU-bound call on one core"] = median(
        lambda: lib.rpc.rpc_sync("w1", compute, args=(100_000,)), 50
    )
    return figures


SCENARIOS = {
    "calls": Scenario(calls),
    "tcp": Scenario(over_tcp, link="tcp"),
    "encrypted": Scenario(over_tcp, link="encrypted"),
    "references": Scenario(references),
    "tensors": Scenario(tensors),
    "training": Scenario(training),
    "threads": Scenario(threads),
    "many_callers": Scenario(many_callers, size=9),
    "crowd": Scenario(crowd, size=6),
    "busy_callee": Scenario(busy_callee),
    "sparse": Scenario(sparse),
    "one_core": Scenario(one_core, cores=1),
}
