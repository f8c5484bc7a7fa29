import asyncio
import concurrent.futures
import contextvars
import gc
import pickle
import signal
import threading
import traceback
import weakref

import pytest
from support import eventually

from rpcfast import CallCancelled, CallTimeout, RpcError
from rpcfast.futures import Future, as_completed, collect_all, fork, wait_all

colour = contextvars.ContextVar("colour", default="none")


def done(value):
    future = Future()
    future.set_result(value)
    return future


def explode(_future=None):
    raise KeyError("boom")


def test_a_value_is_read_in_every_way():
    future = Future[int]()
    assert not future.done()
    future.set_result(3)
    assert (future.done(), future.value(), future.wait(), future.exception()) == (True, 3, 3, None)


def test_misuse_is_an_error():
    future = Future()
    with pytest.raises(RpcError, match="not done"):
        future.value()
    with pytest.raises(TypeError, match="callable"):
        future.then(None)
    with pytest.raises(TypeError, match="exception instance"):
        future.set_exception(ValueError)
    with pytest.raises(ValueError, match="timeout"):
        future.wait(-1)
    with pytest.raises(RpcError, match="cannot be pickled"):
        pickle.dumps(future)
    future.set_result(1)
    for again in future.set_result, future.set_exception:
        with pytest.raises(RpcError, match="only once"):
            again(ValueError())
    assert future.value() == 1


def test_a_wait_that_times_out_leaves_the_future_pending():
    future = Future()
    with pytest.raises(CallTimeout):
        future.wait(0.01)
    future.set_result(1)
    assert future.wait(0) == 1


def test_every_waiting_thread_is_woken():
    future, seen = Future(), []
    threads = [threading.Thread(target=lambda: seen.append(future.wait())) for _ in range(20)]
    for thread in threads:
        thread.start()
    future.set_result("go")
    for thread in threads:
        thread.join()
    assert seen == ["go"] * 20


def test_exactly_one_of_many_threads_completes_it():
    def race(future, value):
        try:
            future.set_result(value)
        except RpcError:
            return False
        return True

    for _ in range(50):
        future = Future()
        wins = wait_all([fork(race, future, value) for value in range(4)])
        assert wins.count(True) == 1
        assert wins[future.value()]


def test_ctrl_c_interrupts_a_wait_even_if_another_thread_takes_the_signal():
    future = Future()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        future.wait()
    future.set_result(1)
    assert future.wait() == 1


def test_callbacks_get_their_future_in_order_and_in_their_own_context():
    future, seen = Future(), []
    for name in "red", "green":
        token = colour.set(name)
        future.add_done_callback(lambda given: seen.append((given, colour.get())))
        colour.reset(token)
    fork(future.set_result, None).wait()
    assert seen == [(future, "red"), (future, "green")]


@pytest.mark.logs_errors("Callback .* raised")
def test_a_callback_that_raises_is_logged_and_the_rest_run(caplog):
    future = Future()
    future.add_done_callback(explode)
    later = future.then(lambda _: "ran")
    future.set_result(None)
    assert later.value() == "ran"
    assert "boom" in caplog.text


def test_a_pending_future_with_callbacks_needs_no_collector():
    gc.disable()
    try:
        future = Future()
        future.then(id)
        reference = weakref.ref(future)
        del future
        assert reference() is None
    finally:
        gc.enable()


def test_an_error_keeps_its_class_and_traceback_along_a_chain():
    last = done(0).then(explode).then(Future.value).then_async(lambda parent: parent)
    lengths = set()
    for _ in range(3):
        with pytest.raises(KeyError) as caught:
            last.wait()
        lengths.add(len(caught.traceback))
    assert "in explode" in "".join(traceback.format_exception(caught.value))
    assert len(lengths) == 1


def test_then_async_follows_the_returned_future():
    inner = Future()
    outer = done(1).then_async(lambda _: inner)
    assert not outer.done()
    inner.set_result(2)
    assert outer.value() == 2
    assert isinstance(done(1).then_async(lambda _: 5).exception(), TypeError)


@pytest.mark.parametrize("link", ["then", "then_async", "set_result"])
def test_chains_of_any_length_run_and_are_freed(link):
    def extend(future):
        if link == "then":
            return future.then(lambda parent: parent.value() + 1)
        if link == "then_async":
            return future.then_async(lambda parent: done(parent.value() + 1))
        child = Future()
        future.add_done_callback(lambda parent: child.set_result(parent.value() + 1))
        return child

    for complete in True, False:
        first = last = Future()
        for _ in range(100_000):
            last = extend(last)
        if complete:
            first.set_result(0)
            assert last.value() == 100_000
        reference = weakref.ref(last)
        del first, last
        assert reference() is None


def test_a_deeply_nested_callback_may_wait_for_a_step_it_caused():
    def nest(depth):
        inner = Future()
        result = inner.then(lambda _: nest(depth - 1) if depth else "bottom")
        inner.set_result(None)
        return result.wait(5)

    assert nest(80) == "bottom"


@pytest.mark.logs_errors("nobody looked")
def test_only_a_failure_that_nobody_saw_is_logged_and_only_once(caplog):
    gc.collect()
    caplog.clear()
    done(0).then(explode).exception()
    Future().cancel()
    done(0).then(explode).then(Future.value).then(Future.value)
    gc.collect()
    assert caplog.text.count("nobody looked") == 1


def test_wait_all_raises_the_first_error_without_waiting_for_the_rest():
    with pytest.raises(KeyError):
        wait_all([Future(), fork(explode), Future()])
    assert wait_all([]) == []
    assert wait_all(iter([done(1), fork(int, "2")])) == [1, 2]


def test_collect_all_waits_for_failures_too():
    members = [fork(explode), Future()]
    combined = collect_all(members)
    members[0].exception()
    assert not combined.done()
    members[1].set_result(1)
    assert combined.wait() == members
    assert collect_all([]).value() == []


def test_as_completed_yields_in_order_of_completion():
    first, second, never = Future(), Future(), Future()
    stream = as_completed([never, second, first], timeout=0.05)
    first.set_result(1)
    second.set_result(2)
    assert [next(stream), next(stream)] == [first, second]
    with pytest.raises(TimeoutError):
        next(stream)


def test_foreign_futures_are_accepted():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert wait_all([pool.submit(pow, 2, 3), done(1)]) == [8, 1]
        with pytest.raises(KeyError):
            wait_all([pool.submit(explode)])
    with pytest.raises(TypeError, match="Expected a future"):
        wait_all([3])


def test_fork_runs_elsewhere_in_this_context_and_nests():
    def descend(depth):
        return fork(descend, depth - 1).wait() if depth else colour.get()

    def start():
        colour.set("blue")
        return descend(100)

    assert contextvars.copy_context().run(start) == "blue"
    assert fork(threading.get_ident).wait() != threading.get_ident()
    assert fork(dict, func=1).wait() == {"func": 1}


def test_cancel_stops_only_what_has_not_started():
    future = Future()
    assert future.cancel()
    assert isinstance(future.exception(), CallCancelled)
    assert not done(1).cancel()
    started, release = threading.Event(), threading.Event()
    running = fork(lambda: (started.set(), release.wait())[1])
    eventually(started.is_set)
    assert not running.cancel()
    release.set()
    assert running.wait() is True


def test_await():
    async def main():
        with pytest.raises(KeyError):
            await fork(explode)
        slow = Future()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow, 0.01)
        return slow, await asyncio.gather(fork(pow, 2, 3), done(1))

    slow, values = asyncio.run(main())
    slow.set_result("after the loop has closed")
    assert values == [8, 1]


def test_a_cancelled_step_does_not_run_and_a_running_one_is_not_cancelled():
    parent, ran = Future(), []
    cancelled = parent.then(ran.append)
    running = parent.then(lambda _: running.cancel())
    assert cancelled.cancel()
    parent.set_result(None)
    assert (ran, running.value()) == ([], False)
