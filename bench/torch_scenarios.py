"""The work that is timed beside torch. Each scenario returns seconds by row."""

import os
import statistics
import threading
import time
import timeit

from libraries import load
from peer_scenarios import compute, echo


def last_element(tensor):
    return tensor[-1].item()


class Counter:
    def add(self, amount):
        self.latest = amount
        return amount + 1


def small_call(lib, to="w1"):
    rpc_sync = lib.rpc.rpc_sync
    return lambda: rpc_sync(to, echo, args=(7,))


def one_way(lib, clock, megabytes):
    tensor = lib.torch.ones(megabytes << 18)
    return clock.median(lambda: lib.rpc.rpc_sync("w1", last_element, args=(tensor,)), 1)


def profiled_call(lib, clock, torch_ops):
    if lib.name == "torch":  # only its older profiler follows calls, and it always has operators
        profile = lib.torch.autograd.profiler_legacy.profile()
    else:
        profile = lib.profiler.profile(torch_ops=torch_ops)
    with profile:
        return clock.median(small_call(lib), 7, longer=0.5)


def training_step(lib, clock):
    torch = lib.torch
    near = torch.nn.Linear(64, 64)
    far = lib.nn.RemoteModule("w1/cpu", torch.nn.Linear, args=(64, 64))
    parameters = [*far.remote_parameters(), *map(lib.rpc.RRef, near.parameters())]
    optimizer = lib.optim.DistributedOptimizer(torch.optim.SGD, parameters, lr=0.05)
    batch = torch.randn(32, 64)

    def step():
        with lib.autograd.context() as context:
            loss = far.forward(near(batch)).square().mean()
            lib.autograd.backward(context, [loss])
            optimizer.step(context)
        return loss

    first = step().item()
    return clock.median(step, lambda loss: loss.item() < first)


def one_host(library, clock):
    with library.group() as lib:
        rpc, numbers, small = lib.rpc, list(range(1000)), lib.torch.ones(256)
        counter = rpc.remote("w1", Counter)

        def pipelined():
            return lib.futures.wait_all([rpc.rpc_async("w1", echo, args=(n,)) for n in numbers])

        times = sorted(clock.times(small_call(lib), 7))
        figures = {
            "Small call": statistics.median(times),
            "Small call, 99th percentile": times[len(times) * 99 // 100],
            "1,000 calls in flight, each": clock.median(pipelined, numbers) / len(numbers),
            "Method of an RRef": clock.median(lambda: counter.rpc_sync().add(1), 2),
            "`remote` and `to_here`": clock.median(
                lambda: rpc.remote("w1", echo, args=(7,)).to_here(), 7
            ),
            "1 KB tensor, echoed": clock.median(
                lambda: rpc.rpc_sync("w1", echo, args=(small,)), small.equal
            ),
            "1 MB tensor": one_way(lib, clock, 1),
            "64 MB tensor": one_way(lib, clock, 64),
            "Training step": training_step(lib, clock),
            "Profiled call, `torch_ops=False`": profiled_call(lib, clock, torch_ops=False),
            "Profiled call, with torch's operators": profiled_call(lib, clock, torch_ops=True),
        }
        counter = None
    return figures


def over_tcp(library, clock):
    with library.group() as lib:
        return {
            "Small call": clock.median(small_call(lib), 7),
            "64 MB tensor": one_way(lib, clock, 64),
        }


# Where polling may lose.


def call_many_times(name, to, count):
    call = small_call(load(name), to)
    return sum(call() for _ in range(count))


_BUSY, _STOP = threading.Event(), threading.Event()


def stay_busy():
    """Returns how long a millisecond of its own processor time took."""
    _BUSY.set()
    wall, own = time.perf_counter(), time.thread_time()
    while not _STOP.is_set():
        sum(range(100))
    return (time.perf_counter() - wall) / (time.thread_time() - own) / 1000


def wait_until_busy():
    _BUSY.wait()


def stop_being_busy():
    _STOP.set()


def hard_pair(library, clock):
    with library.group() as lib:
        rpc = lib.rpc

        def sixteen_threads():
            sums = []
            threads = [
                threading.Thread(target=lambda: sums.append(call_many_times(lib.name, "w1", 25)))
                for _ in range(16)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return sum(sums)

        def processor_time():
            return time.process_time() + rpc.rpc_sync("w1", time.process_time)

        figures = {"16 calling threads, each call": clock.median(sixteen_threads, 7 * 400) / 400}
        call, before = small_call(lib), processor_time()
        for _ in range(calls := 10 * clock.fewest):
            time.sleep(0.01)
            call()
        figures["Processor time for a call every 10 ms"] = (processor_time() - before) / calls
        busy = rpc.rpc_async("w1", stay_busy)
        rpc.rpc_sync("w1", wait_until_busy)
        # Without a pause, most calls would pass before the computing thread has the GIL again.
        figures["Call to a worker that computes in Python"] = clock.median(call, 7, pause=1e-3)
        rpc.rpc_sync("w1", stop_being_busy)
        figures["1 ms of that worker's own work"] = busy.wait()
    return figures


def crowd(library, clock):
    with library.group(6) as lib:

        def each_call(callees):
            def everyone():
                return lib.futures.wait_all(
                    [
                        lib.rpc.rpc_async(caller, call_many_times, args=(lib.name, callee, 40))
                        for caller, callee in callees.items()
                    ]
                )

            return clock.median(everyone, [7 * 40] * len(callees)) / 40 / len(callees)

        return {
            "Five callers of one server, each call": each_call(dict.fromkeys(range(1, 6), 0)),
            "Six workers in a ring, each call": each_call({n: (n + 1) % 6 for n in range(6)}),
        }


def one_core(library, clock):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with library.group() as lib:
        return {
            "Small call, on one core": clock.median(small_call(lib), 7),
            "Call that computes for 2 ms, on one core": clock.median(
                lambda: lib.rpc.rpc_sync("w1", compute, args=(2e-3,)), 2e-3
            ),
        }


# Within one process.


def _each_loop(clock, statement, **names):
    timer = timeit.Timer(statement, globals=names)
    return clock.median(lambda: timer.timeit(500), bool, longer=0.2) / 500


def futures(library, clock):
    names = {"Future": load(library.name).futures.Future, "step": lambda _: 1}
    plain = "f = Future(); f.set_result(1); f.wait()"
    chained = "f = Future(); g = f.then(step); f.set_result(1); g.wait()"
    return {
        "Future: make, set, wait": _each_loop(clock, plain, **names),
        "Future, with `then`": _each_loop(clock, chained, **names),
    }


def scopes(library, clock, private=False):
    lib = load(library.name)
    scope = lib.profiler.record_function
    if private and lib.name == "torch":
        scope = lib.torch._C._profiler._RecordFunctionFast
    statement = "with scope('step'): pass"
    idle = _each_loop(clock, statement, scope=scope)
    timer = timeit.Timer(statement, globals={"scope": scope})
    options = {} if lib.name == "torch" else {"torch_ops": False}
    recording, ending = [], []

    def one_profile():
        with lib.profiler.profile(**options) as profile:
            recording.append(statistics.median(timer.repeat(10, 500)) / 500)
            start = time.perf_counter()
        counts = {row.key: row.count for row in profile.key_averages()}
        ending.append(time.perf_counter() - start)
        return counts["step"]

    # One profile records for 2 ms, which a single slow spell of the host can cover.
    clock.times(one_profile, 5000)
    return {
        "`record_function`, idle": idle,
        "`record_function`, recording": statistics.median(recording),
        "Ending a profile of 5,000 scopes, and `key_averages`": statistics.median(ending),
    }


def private_scopes(library, clock):
    return scopes(library, clock, private=True)
