"""The cost of observation per operator, in each state, beside torch and OpenTelemetry."""

import contextlib
import importlib
import os
import shutil
import statistics
import subprocess
import sys
import timeit
from operator import truediv
from pathlib import Path

import pytest

import rpcfast
from rpcfast import observers, ops
from rpcfast.profiler import profile, record_function

LOOPS = 10_000
EXTENSION = Path(__file__).parents[1] / "tests" / "_observe" / "cimport_example.pyx"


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


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    """Each way to run LOOPS operators."""
    folder = tmp_path_factory.mktemp("extension")
    shutil.copy(EXTENSION, folder)
    env = {**os.environ, "PYTHONPATH": str(Path(rpcfast.__file__).parents[1])}
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-3", "-i", EXTENSION.name]
    subprocess.run(command, cwd=folder, env=env, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        extension = importlib.import_module(EXTENSION.stem)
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
