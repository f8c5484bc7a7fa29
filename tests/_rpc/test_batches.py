"""functions.batched: who shares a batch, when it runs, and who leaves it."""

import asyncio
import threading

import pytest
from support import eventually

import rpcfast as rpc
from rpcfast.functions import batched, one_at_a_time
from rpcfast.futures import wait_all
from rpcfast.profiler import profile, record_function

NEVER = 1000


@pytest.fixture(scope="module")
def worker(base_options):
    with rpc.LocalCluster(1, rpc.Options(**base_options, num_worker_threads=1)) as started:
        yield started[0]


@batched(max_size=4, max_wait=NEVER)
def company(items):
    with record_function("batch"):
        return [(item, items) for item in items]


@batched(max_size=4, max_wait=NEVER)
async def company_async(items):
    await asyncio.sleep(0)
    return [(item, items) for item in items]


@batched(100, 0.02)
def impatient(items):
    return [-item for item in items]


@batched(2, NEVER)
def misbehave(items):
    if items[0] == "raise":
        raise KeyError("bad batch")
    return items[0]


class Model:
    def __init__(self, factor):
        self.factor, self.thread = factor, threading.get_ident()

    @batched(2, NEVER)
    def scale(self, items):
        return [(self.factor * item, sum(items)) for item in items]

    @batched(2, NEVER)
    def is_on_own_thread(self, items):
        return [threading.get_ident() == self.thread] * len(items)


@one_at_a_time
class SerialModel(Model):
    pass


def batching():
    return sum(call["stage"] == "batching" for call in rpc.debug_info()["calls_in"])


def call_each(worker, function, items):
    return [rpc.rpc_async(worker, function, (item,)) for item in items]


@pytest.mark.parametrize("function", [company, company_async])
def test_a_full_batch_runs_and_each_caller_gets_its_own_result(worker, function):
    results = wait_all(call_each(worker, function, range(12)))
    assert results == [(n, list(range(n - n % 4, n - n % 4 + 4))) for n in range(12)]


def test_a_partial_batch_runs_after_its_wait(worker):
    assert wait_all(call_each(worker, impatient, range(3))) == [0, -1, -2]
    assert rpc.remote(worker, impatient, (4,)).to_here() == -4


@pytest.mark.parametrize("kind", [Model, SerialModel])
def test_batches_belong_to_one_object(worker, kind):
    one, ten = (rpc.remote(worker, kind, (factor,)).rpc_async() for factor in (1, 10))
    calls = [one.scale(1), ten.scale(2), one.scale(3), ten.scale(4)]
    assert wait_all(calls) == [(1, 4), (20, 6), (3, 4), (40, 6)]
    if kind is SerialModel:
        assert all(wait_all([one.is_on_own_thread(n) for n in range(4)]))


def test_copies_of_a_closure_share_a_batch_only_if_their_values_agree(worker):
    def scaler(factor):
        return batched(2, NEVER)(lambda items: [factor * item for item in items])

    calls = [rpc.rpc_async(worker, scaler(factor), (1,)) for factor in (2, 3, 2, 3)]
    assert [call.result(30) for call in calls] == [2, 3, 2, 3]


def test_an_interrupted_cancelled_or_timed_out_item_leaves_its_batch(worker):
    stays, interrupted, cancelled = call_each(worker, company, "abc")
    eventually(lambda: rpc.rpc_sync(worker, batching) == 3)
    interrupted.interrupt()
    assert cancelled.cancel() and isinstance(interrupted.exception(), rpc.CallCancelled)
    with pytest.raises(rpc.CallTimeout):
        rpc.rpc_sync(worker, company, ("d",), timeout=0.05)
    eventually(lambda: rpc.rpc_sync(worker, batching) == 1)
    wait_all(call_each(worker, company, "xyz"))
    assert stays.result() == ("a", list("axyz"))


@pytest.mark.parametrize(
    ("item", "kind", "text"),
    [("raise", KeyError, "bad batch"), ([1], ValueError, "length 1 for 2"), (7, TypeError, "list")],
)
def test_a_bad_batch_fails_its_own_calls_only(worker, item, kind, text):
    calls = call_each(worker, misbehave, [item, item, [1, 2], None])
    for call in calls[:2]:
        with pytest.raises(kind, match=text):
            call.wait()
    assert wait_all(calls[2:]) == [1, 2]


def test_the_profile_has_each_item_and_the_batch_once(worker):
    with profile() as prof:
        wait_all(call_each(worker, company, range(4)))
    names = [event.name for event in prof.events()]
    assert names.count("rpc_async#company(worker0 -> worker1)") == 4
    assert sum(name.endswith(": batch") for name in names) == 1


def test_the_profile_has_a_batch_whose_first_item_has_left(worker):
    (unprofiled,) = call_each(worker, company, "a")
    with profile() as prof:
        calls = call_each(worker, company, "b")
        eventually(lambda: rpc.rpc_sync(worker, batching) == 2)
        assert unprofiled.cancel()
        wait_all(calls + call_each(worker, company, "cde"))
    assert sum(event.name.endswith(": batch") for event in prof.events()) == 1


def test_the_columns_of_a_data_frame_are_not_taken_for_results():
    class Frame(list):
        columns = ("score",)

    with pytest.raises(TypeError, match="list of results, not Frame"):
        batched(2, NEVER)(lambda items: Frame(Frame.columns))(1)


def test_a_local_call_is_a_batch_of_one():
    assert company(1) == asyncio.run(company_async(1)) == (1, [1])
    assert Model(2).scale(3) == (6, 3)


def test_mistakes_are_named(worker):
    for args, kwargs in ((1, 2), None), ((), {"items": 1}):
        with pytest.raises(TypeError, match="passes one item"):
            rpc.rpc_sync(worker, company, args, kwargs)
    for limits in (0, 1), (2, -1), (2, float("nan")):
        with pytest.raises(ValueError, match="max_"):
            batched(*limits)
    for limits in (len,), (2.5, 1), (2, "1"):
        with pytest.raises(TypeError, match="max_"):
            batched(*limits)
    for function in lambda: 0, lambda a, b, c: 0, lambda items: (yield), staticmethod(len), company:
        with pytest.raises(TypeError, match="batched"):
            batched(2, 1)(function)


@batched(3, NEVER)
def parse(texts):
    return [int(text) if text.isdigit() else ValueError(text) for text in texts]


def test_an_exception_among_the_results_fails_that_item_alone(worker):
    one, bad, three = (rpc.rpc_async(worker, parse, (text,)) for text in "1x3")
    assert (one.wait(), three.wait()) == (1, 3)
    for use in bad.wait, lambda: parse("x"):
        with pytest.raises(ValueError, match="x"):
            use()


@batched(10_000, NEVER)
def crowd(items):
    return items


def test_thousands_of_waiting_items_leave_in_any_order(worker):
    calls = [rpc.rpc_async(worker, crowd, (n,)) for n in range(5000)]
    rpc.rpc_sync(worker, int)  # by now they have all joined the batch
    for call in calls[::-2] + calls[::2]:
        call.interrupt()
    assert {type(call.exception()) for call in calls} == {rpc.CallCancelled}
