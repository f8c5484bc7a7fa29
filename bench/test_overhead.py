"""The cost of observation: per operator, beside torch and OpenTelemetry, and then per call."""

import contextlib
import importlib
import logging
import os
import shutil
import statistics
import subprocess
import sys
import time
import timeit
from operator import truediv
from pathlib import Path

import pytest

import rpcfast
from rpcfast import monitor, observers, ops
from rpcfast.profiler import profile, record_function

LOOPS = 10_000
EXTENSION = Path(__file__).parents[1] / "tests" / "_observe" / "cimport_example.pyx"
CALLS = 1000


def bare(x):
    return x + 1


def empty():
    pass


def nothing(*_):
    pass


ops.register("bench::increment")(bare)
decorated = record_function("increment")(bare)


@contextlib.contextmanager
def ten_disabled():
    with contextlib.ExitStack() as stack:
        for _ in range(10):
            stack.enter_context(observers.add(nothing, nothing)).disable()
        yield


STATES = {
    "idle": contextlib.nullcontext,
    "ten_disabled": ten_disabled,
    "sampled": lambda: observers.add(nothing, nothing, sampling_prob=0.001, seed=0),
    "always_on": lambda: observers.add(nothing, nothing),
    "inputs_outputs": lambda: observers.add(
        nothing, nothing, needs_inputs=True, needs_outputs=True
    ),
    "profiled": lambda: profile(torch_ops=False),
    "aggregated": lambda: profile(aggregate=True),
}


def looped(statement, **names):
    timer = timeit.Timer(statement, globals=names)
    return lambda: timer.timeit(LOOPS)


def compiled(source, folder):
    shutil.copy(source, folder)
    env = {**os.environ, "PYTHONPATH": str(Path(rpcfast.__file__).parents[1])}
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-3", "-i", source.name]
    subprocess.run(command, cwd=folder, env=env, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module(source.stem)


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    """Each way to run LOOPS operators."""
    extension = compiled(EXTENSION, tmp_path_factory.mktemp("extension"))
    return {
        "bare": looped("f(1)", f=bare),
        "empty": looped("f()", f=empty),
        "decorated": looped("f(1)", f=decorated),
        "block": looped("with scope('increment'): f(1)", f=bare, scope=record_function),
        "dispatched": looped("f(1)", f=ops.get("bench::increment")),
        "cython": lambda: extension.repeat(LOOPS),
    }


def measure(benchmark, group, run):
    benchmark.group = f"{LOOPS} operators: {group}"
    benchmark.pedantic(run, rounds=30, warmup_rounds=2)


def test_bare(benchmark, ways):
    measure(benchmark, "decorated", ways["bare"])


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("way", ["decorated", "block", "dispatched", "cython"])
def test_operator(benchmark, ways, way, state):
    with STATES[state]():
        measure(benchmark, way, ways[way])


def beside(benchmark, scope):
    benchmark.group = f"{LOOPS} operators: block"
    benchmark.pedantic(looped("with scope('increment'): f(1)", f=bare, scope=scope), rounds=3)


@pytest.mark.parametrize("state", ["idle", "profiled"])
def test_torch(benchmark, state):
    torch = pytest.importorskip("torch")
    with torch.profiler.profile() if state == "profiled" else contextlib.nullcontext():
        beside(benchmark, torch.profiler.record_function)


@pytest.mark.parametrize("rate", [0, 0.001, 1])
def test_opentelemetry(benchmark, rate):
    trace = pytest.importorskip("opentelemetry.sdk.trace")
    provider = trace.TracerProvider(trace.sampling.TraceIdRatioBased(rate), shutdown_on_exit=False)
    beside(benchmark, provider.get_tracer("bench").start_as_current_span)


@pytest.mark.parametrize(
    ("measured", "against", "limit"),
    [
        ("decorated ten_disabled", "decorated idle", 1.1),
        ("block ten_disabled", "block idle", 1.1),
        ("decorated sampled", "decorated idle", 1.25),
        ("block sampled", "block idle", 1.25),
        ("decorated idle", "bare idle", 2),
        ("cython idle", "empty idle", 0.1),
    ],
)
def test_targets(ways, measured, against, limit):
    times = {measured: [], against: []}
    for _ in range(100):
        for case, taken in times.items():
            way, state = case.split()
            with STATES[state]():
                taken.append(timeit.timeit(ways[way], number=1))
    # Neighbours in time share the machine's mood, so they are compared in pairs.
    ratio = statistics.median(map(truediv, times[measured], times[against]))
    print(f"{measured} against {against}: {ratio:.3f}x, at most {limit}x")
    assert ratio <= limit


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The address of a group with one other worker."""
    address = f"file://{tmp_path_factory.mktemp('group')}/group"
    options = rpcfast.Options(init_method=address, secret="bench", bind_address="127.0.0.1")
    with rpcfast.LocalCluster(1, options):
        yield address


def calls(function=bare):
    for _ in range(CALLS):
        rpcfast.rpc_sync(1, function, (1,))


def log_a_line(number):
    logging.getLogger("bench").info("line %d", number)


def install_tracing():
    """With no provider the spans do nothing, which leaves the cost of the API and of our hooks."""
    importlib.import_module("rpcfast.otel").install()


CALL_STATES = {
    "unobserved": contextlib.nullcontext,
    "profiled": lambda: profile(torch_ops=False),
    "profiled with `aggregate`": lambda: profile(aggregate=True),
    "profiled with `sample_stacks`": lambda: profile(torch_ops=False, sample_stacks=True),
    "under `forward_logs`": rpcfast.forward_logs,
}


def measure_calls(benchmark, state, function=bare):
    benchmark.group = f"{CALLS} calls"
    benchmark.extra_info.update(label=f"A small call, {state}", count=CALLS)
    benchmark.pedantic(calls, (function,), rounds=8, warmup_rounds=1)


@pytest.mark.parametrize("state", CALL_STATES)
def test_call(benchmark, url, state):
    with CALL_STATES[state]():
        measure_calls(benchmark, state)


def test_call_that_forwards_a_record(benchmark, url, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bench"), "handlers", [logging.NullHandler()])
    monkeypatch.setattr(logging.getLogger("bench"), "propagate", False)
    with rpcfast.forward_logs():
        measure_calls(benchmark, "forwarding one log record", log_a_line)


@pytest.mark.parametrize("question", ["stacks", "metrics"])
def test_looking_into_a_group(benchmark, url, question):
    if question == "metrics":
        pytest.importorskip("prometheus_client")
    kept = [rpcfast.remote(1, bytes, (100,)) for _ in range(1000)]
    kept[-1].to_here()
    benchmark.group = "one look at a group that has 1,000 RRefs"
    benchmark.extra_info.update(label=f"`monitor.{question}` of two workers", count=1)
    ask = getattr(monitor, question)
    benchmark.pedantic(ask, (url,), {"secret": "bench"}, rounds=10, warmup_rounds=1)


def test_critical_path(benchmark, url):
    with profile(torch_ops=False) as prof:
        calls(decorated)
    benchmark.group = f"the critical path of {CALLS} calls"
    benchmark.extra_info.update(label="`critical_path()`, for each event", count=2 * CALLS)
    assert len(benchmark.pedantic(prof.critical_path, rounds=5, warmup_rounds=1)) == 2 * CALLS


def least(run, repeat=10):
    return min(timeit.repeat(run, number=1, repeat=repeat))


def test_counters_cost_a_small_call_under_3_percent(url, tmp_path):
    counting = compiled(Path(__file__).with_name("counting.pyx"), tmp_path)
    counted, called = least(lambda: counting.repeat(CALLS)), least(calls)
    print(f"counters: {counted / CALLS * 1e9:.0f} ns, {counted / called:.1%} of a small call")
    assert counted / called <= 0.03


def test_what_a_profile_adds_to_a_call(url):
    plain, profiled = [], []
    for _ in range(15):
        plain.append(least(calls, 2))
        with profile(torch_ops=False):
            profiled.append(least(calls, 2))
    added = (min(profiled) - min(plain)) / CALLS
    print(f"a profile adds {added * 1e6:.2f} us to a small call, at most 4")
    assert added <= 4e-6


def time_lost(seconds=0.4):
    """The part of its time for which a busy thread did not run."""
    began, used = time.monotonic(), time.thread_time()
    while time.monotonic() < began + seconds:
        sum(range(1000))
    return 1 - (time.thread_time() - used) / (time.monotonic() - began)


def test_sampling_stacks_costs_under_2_percent():
    usual = min(time_lost() for _ in range(3))
    with profile(torch_ops=False, sample_stacks=True):
        cost = min(time_lost() for _ in range(3)) - usual
    print(f"sampled stacks: {cost:.1%} of a busy thread's time")
    assert cost <= 0.02


def test_traced_call(benchmark, url):
    """It comes last, since tracing cannot be turned off."""
    pytest.importorskip("opentelemetry")
    for rank in 0, 1:
        rpcfast.rpc_sync(rank, install_tracing)
    measure_calls(benchmark, "after `otel.install()`, with no tracer provider")
