"""A one_at_a_time object lives on one thread."""

import sqlite3
import threading
import time

import pytest
from support import PATIENCE, eventually, set_event, wait_event

import rpcfast as rpc
from rpcfast.futures import wait_all

FREED = []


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


class Database(Actor):
    def __init__(self):
        super().__init__()
        self.connection = sqlite3.connect(":memory:")

    def query(self):
        return self.connection.execute("select 1").fetchone()

    def __del__(self):
        FREED.append(self.is_at_home())


class Factory:
    def make(self):
        return Actor()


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


@pytest.mark.parametrize("way", ["class", "function", "method"])
def test_hundreds_share_a_few_threads_and_still_call_each_other(workers, way):
    factory = rpc.remote(1, Factory).remote()
    make = {
        "class": lambda: rpc.remote(1, Actor),
        "function": lambda: rpc.remote(1, lambda: Actor()),
        "method": factory.make,
    }[way]
    actors = [make() for _ in range(400)]
    assert all(wait_all([actor.rpc_async().is_at_home() for actor in actors]))
    assert rpc.rpc_sync(1, threading.active_count) < 100
    pairs = list(zip(actors[:60], actors[-60:], strict=True))
    assert all(wait_all([first.rpc_async().ask(second) for first, second in pairs]))
    assert all(wait_all([first.rpc_async().ask_through(2, second) for first, second in pairs]))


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


def test_a_handler_that_never_returns_does_not_keep_its_object_from_calls(workers):
    def build_and_stay():
        used = threading.Event()
        actor = rpc.RRef(Actor())
        actor.rpc_async().is_at_home().add_done_callback(lambda _: used.set())
        return used.wait(PATIENCE)

    assert rpc.rpc_sync(2, build_and_stay)


def test_an_object_of_the_main_thread_gets_one_thread_for_its_calls(workers):
    @rpc.functions.one_at_a_time
    class Local:
        def thread(self):
            time.sleep(0.001)
            return threading.get_ident()

    local = rpc.RRef(Local())
    assert len(set(wait_all([local.rpc_async().thread() for _ in range(20)]))) == 1
