"""A one_at_a_time object lives on one thread."""

import contextvars
import sqlite3
import threading
import time

import pytest
from support import eventually, set_event, wait_event

import rpcfast as rpc
from rpcfast.futures import Future, wait_all

FREED = []
KEPT = []
LOCK = threading.Lock()


@rpc.functions.one_at_a_time
class Actor:
    def __init__(self):
        self.thread = threading.get_ident()

    def is_at_home(self):
        return threading.get_ident() == self.thread

    def ask(self, other):
        return other.rpc_sync().is_at_home() and self.is_at_home()

    def ask_through(self, worker, other):
        return rpc.rpc_sync(worker, lambda: other.rpc_sync().is_at_home())

    def call_under_a_lock(self):
        with LOCK:
            return rpc.rpc_sync(0, time.sleep, (0.002,))

    def hold(self, name):
        wait_event(name)


class Database(Actor):
    def __init__(self):
        super().__init__()
        self.connection = sqlite3.connect(":memory:")

    def query(self):
        return self.connection.execute("select 1").fetchone()

    def __del__(self):
        FREED.append(self.is_at_home())


def build_several(count):
    return [rpc.RRef(Actor()) for _ in range(count)]


def freed():
    return FREED


def test_it_is_built_used_and_freed_on_one_thread(workers):
    direct, wrapped = rpc.remote(1, Database), rpc.rpc_sync(1, lambda: rpc.RRef(Database()))
    for _ in range(5):
        other = rpc.rpc_async(1, time.sleep, (0.005,))
        assert direct.rpc_sync().query() == wrapped.rpc_async().query().wait() == (1,)
        other.wait()
    del direct, wrapped
    eventually(lambda: rpc.rpc_sync(1, freed) == [True, True])


@pytest.fixture(params=["strangers", "one handler's"])
def actors(request, workers):
    if request.param == "strangers":
        return [rpc.remote(1, Actor) for _ in range(100)]
    return rpc.rpc_sync(1, build_several, (100,))


def test_many_objects_call_each_other(actors):
    assert all(wait_all([actor.rpc_async().is_at_home() for actor in actors]))
    pairs = list(zip(actors[:50], actors[50:], strict=True))
    assert all(wait_all([first.rpc_async().ask(second) for first, second in pairs]))
    assert all(wait_all([first.rpc_async().ask_through(2, second) for first, second in pairs]))


def test_many_objects_hold_one_lock_around_a_call(actors):
    assert wait_all([actor.rpc_async().call_under_a_lock() for actor in actors]) == [None] * 100


def test_a_method_calls_a_neighbour_whose_turn_an_outer_call_has(workers):
    first, second = rpc.rpc_sync(1, build_several, (2,))
    calls = [first.rpc_async().hold("queued"), first.rpc_async().ask_through(2, second)]
    calls += [second.rpc_async().is_at_home() for _ in range(20)]
    rpc.rpc_sync(1, set_event, ("queued",))
    assert all(wait_all(calls)[1:])


def test_a_method_completes_the_future_that_its_neighbour_waits_on(workers):
    def build():
        gate = Future()

        class Gate(Actor):
            def wait(self):
                return gate.wait()

            def open(self):
                gate.set_result("open")

        return rpc.RRef(Gate()), rpc.RRef(Gate())

    first, second = rpc.rpc_sync(1, build)
    assert wait_all([first.rpc_async().wait(), second.rpc_async().open()]) == ["open", None]


def keep_new():
    KEPT.append(Actor())
    return refer_to_kept()


def refer_to_kept():
    return rpc.RRef(KEPT[-1])


def test_an_object_outlives_its_rrefs_on_the_same_thread(workers):
    assert rpc.rpc_sync(2, keep_new).rpc_sync().is_at_home()
    eventually(lambda: rpc.rpc_sync(2, rpc.debug_info)["num_owner_rrefs"] == 0)
    assert rpc.rpc_sync(2, refer_to_kept).rpc_sync().is_at_home()


def test_two_rrefs_to_one_object_share_its_turns(workers):
    class Napper(Actor):
        inside = 0

        def nap(self):
            self.inside += 1
            rpc.futures.fork(time.sleep, 0.005).wait()
            self.inside -= 1
            return self.inside

        def again(self):
            return rpc.RRef(self)

    first = rpc.remote(1, Napper)
    both = first, first.rpc_sync().again()
    assert wait_all([each.rpc_async().nap() for each in both * 3]) == [0] * 6


def test_creation_is_refused_when_the_system_has_no_more_threads(workers, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch, pytest.raises(rpc.RpcError, match="system has no more"):
        patch.setattr(threading.Thread, "start", refuse)
        rpc.RRef(Actor())
    assert rpc.remote(0, Actor).rpc_sync().is_at_home()


@pytest.mark.unsanitized
def test_creation_is_refused_past_the_limit(workers, long):
    if not long:
        pytest.skip("needs --long, and 8,192 threads")
    actors = [rpc.remote(1, Actor) for _ in range(8200)]
    errors = [actor.rpc_async().is_at_home().exception() for actor in actors]
    assert 8 <= sum("limit of 8,192" in str(error) for error in errors) <= 20
    del actors, errors
    eventually(lambda: rpc.remote(1, Actor).rpc_async().is_at_home().exception() is None)


def test_a_run_of_calls_to_one_object_keeps_no_other_call_out(workers):
    class Blocking(Actor):
        def wait(self):
            wait_event("go")

    actor = rpc.remote(2, Blocking)
    home = rpc.rpc_sync(2, lambda: actor.local_value().thread)
    for _ in range(50):
        assert all(actor.rpc_sync().is_at_home() for _ in range(4))
        assert all(wait_all([actor.rpc_async().is_at_home() for _ in range(4)]))
        assert rpc.rpc_sync(2, threading.get_ident) != home
    calls = [actor.rpc_async().wait() for _ in range(3)]
    rpc.rpc_sync(2, set_event, ("go",))
    wait_all(calls)


def test_a_handlers_thread_serves_its_object_while_it_waits(workers):
    def build_and_wait():
        actor = rpc.RRef(Actor())
        return actor.rpc_sync().is_at_home(), rpc.rpc_sync(0, ask_from_outside, (actor,))

    assert rpc.rpc_sync(2, build_and_wait) == (True, True)


def ask_from_outside(actor):
    """In an empty context, so that the call counts as an outer one."""
    return contextvars.Context().run(actor.rpc_sync().is_at_home)


def test_an_object_of_the_main_thread_gets_one_thread_for_its_calls(workers):
    @rpc.functions.one_at_a_time
    class Local:
        def thread(self):
            time.sleep(0.001)
            return threading.get_ident()

    local = rpc.RRef(Local())
    assert len(set(wait_all([local.rpc_async().thread() for _ in range(20)]))) == 1


@pytest.mark.logs_errors("no thread could be started")
def test_a_worker_that_gets_no_more_threads_refuses_objects_and_streams_and_serves_on(launch):
    program = """
        import threading, rpcfast as rpc
        from test_pinning import Actor

        if __name__ == "__main__":
            with rpc.LocalCluster(1):
                actors = [rpc.remote(1, Actor)]
                assert actors[0].rpc_sync().is_at_home()
                rpc.rpc_sync(1, threading.stack_size, (1 << 50,))
                while not (error := actors[-1].rpc_async().is_at_home().exception()):
                    actors.append(rpc.remote(1, Actor))
                print(error)
                try:
                    next(rpc.stream(1, iter, ("ab",)))
                except rpc.RpcError as error:
                    print(error)
                assert actors[0].rpc_sync().is_at_home() and rpc.rpc_sync(1, abs, (-1,)) == 1
                rpc.rpc_sync(1, threading.stack_size, (0,))
    """
    assert launch.script(program).finish().count("the system has no more") >= 2
