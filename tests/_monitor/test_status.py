"""Status, stacks and metrics of one running group."""

import asyncio
import contextlib
import itertools
import json
import marshal
import os
import re
import signal
import sys
import urllib.request

import numpy as np
import pytest
from support import echo, eventually, is_set, set_event, wait_event

import rpcfast as rpc
from rpcfast import monitor
from rpcfast._monitor import rref_sizes
from rpcfast._monitor.deadlocks import find_deadlocks

ODD = 'a"b\\c\n[bold red]\x1b[2J;{x}é'
_gates = itertools.count()


@pytest.fixture
def gate(url):
    """The name of an event that holds handlers until the test ends."""
    yield (name := f"gate {next(_gates)}")
    for rank in 1, 2:
        rpc.rpc_sync(rank, set_event, args=(name,))
        eventually(lambda rank=rank: len(rpc.rpc_sync(rank, rpc.debug_info)["calls_in"]) == 1)


@pytest.fixture
def command(launch, url):
    return lambda *words: launch.command(sys.executable, "-m", "rpcfast", *words, "--join", url)


def status_with(url, condition):
    return eventually(lambda: condition(report := monitor.status(url)) and report)


def stacks_with(url, text, **options):
    return eventually(
        lambda: text in (found := monitor.stacks(url, **options)["worker1"]) and found
    )


def hold(gate):
    wait_event(gate)


async def read_sensor(gate):
    while not is_set(gate):
        await asyncio.sleep(0.01)


async def poll(gate):
    await read_sensor(gate)


async def block_the_loop(gate):
    wait_event(gate, f"{gate} blocks")


def oddly_named(gate):
    wait_event(gate)


def call_oddly_named(gate):
    function = lambda: oddly_named(gate)  # noqa: E731
    function.__qualname__ = ODD
    function.__code__ = function.__code__.replace(co_qualname=ODD)
    return rpc.rpc_async(1, function)


def test_stacks_fold_and_name_the_calls_that_they_serve(url, gate):
    calls = [rpc.rpc_async(1, hold, args=(gate,)) for _ in range(5)]
    calls.append(rpc.rpc_async(1, poll, args=(gate,)))
    stacks_with(url, "5 in all")
    text = stacks_with(url, "Coroutine")
    assert text.count(", in hold\n    wait_event(gate)") == 1
    assert "serving hold for worker0" in text
    assert re.search(r"Coroutine .*serving poll for worker0.*\n.*in poll\n.*\n.*read_sensor", text)
    package = os.path.dirname(rpc.__file__) + os.sep
    assert package not in text
    assert package in monitor.stacks(url, library_frames=True)["worker1"]


@rpc.functions.one_at_a_time
class Ledger:
    def hold(self, gate):
        wait_event(gate)

    def read(self):
        return 0


def test_a_queued_call_names_what_it_waits_behind(url, gate):
    ledger = rpc.remote(1, Ledger)
    calls = [ledger.rpc_async().hold(gate)]
    calls += [ledger.rpc_async().read() for _ in range(3)]
    report = status_with(url, lambda report: [q["count"] for q in report["queues"]] == [3])
    (queue,) = report["queues"]
    assert (queue["function"], queue["callee"]) == ("read", "worker1")
    assert queue["behind"]["reason"] == "the one_at_a_time object Ledger"
    assert (queue["behind"]["function"], queue["behind"]["caller"]) == ("hold", "worker0")
    assert report["deadlocks"] == []
    assert [worker["state"] for worker in report["workers"]] == ["running"] * 3


def test_a_coroutine_that_blocks_the_loop_is_told_from_its_victims(url, gate):
    calls = [rpc.rpc_async(1, poll, args=(gate,)), rpc.rpc_async(1, block_the_loop, args=(gate,))]
    rpc.rpc_sync(1, wait_event, args=(f"{gate} blocks",))
    calls.append(rpc.rpc_async(1, read_sensor, args=(gate,)))  # it cannot even begin
    report = status_with(url, lambda report: [q["count"] for q in report["queues"]] == [2])
    found = {call["function"]: call for call in report["longest_calls"]}
    assert found["block_the_loop"]["stage"] == "blocking the loop"
    for victim in "poll", "read_sensor":
        assert found[victim]["behind"]["function"] == "block_the_loop"
    assert re.search("serving block_the_loop.*blocking the asyncio", monitor.stacks(url)["worker1"])


def test_a_cycle_counts_only_if_two_surveys_show_it():
    def waiting(number, awaited):
        return {"id": number, "caller": "a", "seconds": number, "awaits": ("a", awaited)}

    length = 3 * sys.getrecursionlimit()
    chain = [waiting(number, number + 1) for number in range(length)]
    opened = {"a": {"nested": chain, "held": []}}
    closed = {"a": {"nested": [*chain, waiting(length, length - 2)], "held": []}}
    assert find_deadlocks(opened, opened) == find_deadlocks(opened, closed) == []
    (cycle,) = find_deadlocks(closed, closed)
    assert [call["id"] for call in cycle] == [length, length - 2, length - 1]


def count():
    yield from itertools.count()


@rpc.functions.batched(2, 60)
def double(items):
    return [2 * item for item in items]


def test_streams_batches_and_interrupts_are_counted(url, command, gate):
    assert rpc.futures.wait_all([rpc.rpc_async(2, double, args=(n,)) for n in (1, 2)]) == [2, 4]
    waiting, stopped = rpc.rpc_async(2, double, args=(3,)), rpc.rpc_async(2, poll, args=(gate,))
    stopped.interrupt()
    assert isinstance(stopped.exception(), rpc.CallCancelled)
    with rpc.stream(2, count) as items:
        next(items)
        table, report = command("status"), monitor.status(url)
        assert re.search(
            r"streams interrupted batches\n.*worker2 .* 1 +1 +1\n", table.finish(), re.S
        )
    rpc.rpc_sync(2, double, args=(4,))
    assert waiting.wait() == 6
    stages = {call["function"]: call["stage"] for call in report["longest_calls"]}
    assert stages == {"double": "batching", "count": "waiting for its reader"}
    assert [worker["reconnections"] for worker in report["workers"]] == [0, 0, 0]


def test_services_are_listed_with_their_owners(url, command):
    service = rpc.start_service("ledger", Ledger, on=2, restarts=3)
    assert re.search(r"ledger +worker2 +running +0 of 3", command("status").finish())
    service.stop()


def make_table(size):
    table = np.ones(size, np.uint8)
    return {"table": table, "views": [table[:10], table[10:]]}


def test_memory_and_the_functions_that_made_it(url):
    kept = [rpc.remote(1, make_table, args=(5_000_000,)) for _ in range(3)]
    kept.append(rpc.remote(1, bytes, args=(1000,)))
    kept[-1].to_here()
    report = status_with(url, lambda r: r["workers"][1]["owned_rref_bytes"] == 15_001_000)
    worker = report["workers"][1]
    assert worker["largest_rrefs"][:2] == [
        {"function": "make_table", "count": 3, "bytes": 15_000_000},
        {"function": "bytes", "count": 1, "bytes": 1000},
    ]
    assert worker["rss_bytes"] > 15e6 and worker["cpu_percent"] >= 0
    del kept
    status_with(url, lambda report: report["workers"][1]["owned_rref_bytes"] == 0)


def test_sizes_follow_attributes_and_cycles_and_count_shared_memory_once():
    class Holder:
        def __getattr__(self, name):
            raise AssertionError("measuring ran the program's code")

    holder, array = Holder(), np.zeros(1000, np.uint8)
    holder.itself, holder.parts, holder.module = holder, ({"a": array}, array.T), np
    assert rref_sizes.measure([(holder, "one"), (array, "two")])["owned_rref_bytes"] == 1000


def test_sizes_of_tensors():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(10, 10, bias=False)
    values = model, model.weight[:5], torch.empty(1000, device="meta")
    assert rref_sizes.measure([(value, "f") for value in values])["owned_rref_bytes"] == 400


def test_a_worker_that_does_not_answer_gets_the_py_spy_command(url, command):
    pid = rpc.rpc_sync(2, os.getpid)
    os.kill(pid, signal.SIGSTOP)
    try:
        status = command("status", "--timeout", 0.5)
        assert f"py-spy dump --pid {pid}\n" in monitor.stacks(url, timeout=0.2)["worker2"]
        assert re.search(f"worker2 is not answering.*py-spy dump --pid {pid}", status.finish())
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_name_stays_text_in_a_terminal(url, gate, command):
    call = call_oddly_named(gate)
    stacks_with(url, "oddly_named")
    for process in command("status"), command("stacks"):
        assert 'a"b\\c\\n[bold red]\\x1b[2J;{x}é' in process.finish()
        assert "\x1b" not in process.output
    assert not call.done()


def samples_in(text, **labels):
    parser = pytest.importorskip("prometheus_client.parser")
    return [
        sample
        for family in parser.text_string_to_metric_families(text)
        for sample in family.samples
        if labels.items() <= sample.labels.items()
    ]


def test_metrics_count_calls_and_keep_names_as_text(url, gate):
    pytest.importorskip("prometheus_client")
    for text in "1", "2", "x":
        with contextlib.suppress(ValueError):
            rpc.rpc_sync(1, int, args=(text,))
    for module in json, marshal:
        rpc.rpc_sync(1, module.dumps, args=(0,))
    call = call_oddly_named(gate)
    rpc.rpc_sync(1, set_event, args=(gate,))
    call.wait()
    text = monitor.metrics(url)
    found = samples_in(text, worker="worker1", function="int")
    totals = {sample.name: sample.value for sample in found}
    assert totals["rpcfast_calls_served_total"] == totals["rpcfast_call_seconds_count"] == 3
    assert totals["rpcfast_calls_failed_total"] == 1
    buckets = [sample.value for sample in found if sample.name.endswith("_bucket")]
    assert buckets == sorted(buckets) and buckets[-1] == 3
    assert any(each.labels.get("function", "").endswith(ODD) for each in samples_in(text))
    for name in "json.dumps", "marshal.dumps":
        assert samples_in(text, function=name)[0].value == 1


def test_the_endpoint_is_on_loopback_and_its_labels_are_bounded(url, command):
    pytest.importorskip("prometheus_client")
    server = command("metrics", "--port", 0)
    for number in range(1200):
        function = lambda: echo(0)  # noqa: E731
        function.__qualname__ = f"generated{number}"
        rpc.rpc_sync(2, function)
    address = server.expect("Serving metrics").split()[-1]
    assert address.startswith("http://127.0.0.1:")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as reply:
        lines = reply.read().decode().splitlines()
    served = "\n".join(line for line in lines if line.startswith("rpcfast_calls_served_total"))
    counts = {each.labels["function"]: each.value for each in samples_in(served, worker="worker2")}
    assert len(counts) < 600 and counts["(other)"] > 600 and sum(counts.values()) >= 1200


@pytest.mark.parametrize(
    ("library", "use", "extra"),
    [
        (
            "prometheus_client",
            "from rpcfast import monitor; monitor.metrics('env://')",
            "prometheus",
        ),
        ("opentelemetry", "import rpcfast.otel", "otel"),
    ],
)
def test_a_missing_extra_is_named(launch, library, use, extra):
    program = f"import sys; sys.modules[{library!r}] = None; {use}"
    assert f".[{extra}]" in launch.command(sys.executable, "-c", program).finish(1)
