"""Targets, arguments and errors."""

import asyncio
import collections
import concurrent.futures
import contextvars
import dataclasses
import functools
import json
import math
import operator
import os
import subprocess
import sys
import textwrap
import threading
import traceback

import pytest
from support import echo, eventually

import rpcfast as rpc
from rpcfast.functions import async_execution
from rpcfast.futures import Future

scratch = contextvars.ContextVar("scratch", default="clean")


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x

    @classmethod
    def double(cls, x):
        return cls(2)(x)

    @staticmethod
    def triple(x):
        return 3 * x


async def nap_then_double(x):
    await asyncio.sleep(0)
    return await rpc.rpc_async(0, operator.mul, (x, 2))


@async_execution
def relay(x):
    return rpc.rpc_async(2, operator.neg, (x,))


@async_execution
def in_executor(x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(abs, x)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (echo, 4),
        (str, "4"),
        (math.sqrt, 2),
        (Scale(5), 20),
        (Scale(5).__call__, 20),
        (Scale.double, 8),
        (Scale.triple, 12),
        ("<{}>".format, "<4>"),
        (int.bit_length, 3),
        (functools.partial(pow, 2), 16),
        (lambda x: x + 1, 5),
        ((lambda offset: lambda x: x + offset)(10), 14),
        (nap_then_double, 8),
        (lambda x: nap_then_double(x), 8),
        (relay, -4),
        (functools.partial(relay), -4),
        (in_executor, 4),
    ],
)
def test_targets(workers, target, expected):
    assert rpc.rpc_sync(workers[0], target, (4,)) == expected
    assert rpc.rpc_async(0, target, [4]).wait() == expected
    assert rpc.remote("worker2", target, (4,)).to_here() == expected


def test_workers_are_separate_processes_with_names_and_ranks(workers):
    assert len({rpc.rpc_sync(rank, os.getpid) for rank in range(3)}) == 3
    assert rpc.get_worker_infos() == [rpc.get_worker_info(), *workers]
    assert rpc.rpc_sync(1, rpc.get_worker_info) == rpc.WorkerInfo("worker1", 1)


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        -(2**200),
        float("inf"),
        "\ud800 数据",
        b"\x00",
        {"a": [1, (2.5, None)]},
        list(range(10_000)),
        collections.OrderedDict(a=1),
        {1, 2},
        bytearray(b"x"),
        "é" * 200_000,
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_keep_their_type(workers, value):
    result = rpc.rpc_sync(1, echo, kwargs={"value": value})
    assert (result, type(result)) == (value, type(value))


def test_shared_and_cyclic_arguments_keep_their_shape(workers):
    shared, cycle = [], []
    cycle.append(cycle)
    assert rpc.rpc_sync(1, operator.is_, (shared, shared))
    returned = rpc.rpc_sync(1, echo, (cycle,))
    assert returned[0] is returned


@pytest.mark.parametrize("to", [0, 1])
def test_arguments_are_captured_at_the_call(workers, to):
    items = [1]
    future = rpc.rpc_async(to, echo, (items,))
    items.append(2)
    assert future.wait() == [1]


def test_each_handler_starts_in_a_clean_context(workers):
    assert [rpc.rpc_sync(1, read_and_dirty) for _ in range(5)] == ["clean"] * 5


def read_and_dirty():
    before = scratch.get()
    scratch.set("dirty")
    return before


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        (("nobody", echo), rpc.RpcError, "Unknown worker 'nobody'.*worker0, worker1"),
        ((7, echo), rpc.RpcError, "Unknown worker 7"),
        ((1.0, echo), ValueError, "name, rank or WorkerInfo"),
        ((1, "echo"), TypeError, "callable"),
        ((1, echo, "abc"), TypeError, r"args=\(value,\)"),
        ((1, echo, (), [1]), TypeError, "kwargs"),
        ((1, echo, (1,), None, -2), ValueError, "timeout"),
        ((1, echo, (1,), None, math.nan), ValueError, "timeout"),
        ((1, echo, (1,), None, "1"), TypeError, "timeout"),
        ((1, echo, (threading.Lock(),)), TypeError, "pickle"),
        ((1, echo, (Future(),)), rpc.RpcError, "future cannot be"),
    ],
)
def test_bad_calls_fail_at_the_caller(workers, arguments, kind, text):
    for call in rpc.rpc_sync, rpc.rpc_async, rpc.remote:
        with pytest.raises(kind, match=text):
            call(*arguments)
    eventually(lambda: rpc.debug_info()["calls_out"] == [])


class Quota(Exception):
    def __init__(self, account, *, used):
        super().__init__(f"{account} used {used}")
        self.used = used


class Slotted(OSError):
    __slots__ = ("code",)

    def __new__(cls, *, code):
        return super().__new__(cls)

    def __init__(self, *, code):
        super().__init__(2, "gone", "path")
        self.code = code


@dataclasses.dataclass
class Fields(Exception):
    first: int
    second: str


ERRORS = {
    "keywords": lambda: Quota("größe", used=7),
    "slots": lambda: Slotted(code=3),
    "dataclass": lambda: Fields(first=1, second="b"),
    "os": lambda: FileNotFoundError(2, "gone", "a", None, "b"),
    "unicode": lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    "json": lambda: json.JSONDecodeError("bad", "{", 1),
    "process": lambda: subprocess.CalledProcessError(returncode=3, cmd="ls", output="o"),
    "import": lambda: ImportError("no", name="module"),
    "attribute": lambda: AttributeError("no", name="field"),
    "syntax": lambda: SyntaxError("bad", ("file", 3, 1, "text")),
    "stop": lambda: StopIteration(5),
    "group": lambda: ExceptionGroup("many", [Quota("a", used=1)]),
    "library": lambda: rpc.WorkerLost("gone"),
}
FIELDS = ["errno", "filename", "filename2", "code", "reason", "name", "lineno", "value", "message"]


def throw(kind):
    raise ERRORS[kind]()


@pytest.mark.parametrize("kind", ERRORS)
def test_errors_keep_class_and_fields(workers, kind):
    expected, error = ERRORS[kind](), rpc.rpc_async(1, throw, (kind,)).exception()
    assert (type(error), repr(error), str(error)) == (type(expected), repr(expected), str(expected))
    assert vars(error) == vars(expected)
    for field in FIELDS:
        assert getattr(error, field, None) == getattr(expected, field, None)


def test_an_error_shows_each_hop(workers):
    error = rpc.rpc_async(1, rpc.rpc_sync, (2, throw, ("keywords",))).exception()
    printed = "".join(traceback.format_exception(error))
    assert printed.index("'worker1'") < printed.index("'worker2'") < printed.index("in throw")


def throw_unpicklable():
    raise ValueError("it has a lock", threading.Lock())


def throw_unknown_class():
    module = sys.modules["only_here"] = type(sys)("only_here")
    module.Strange = type("Strange", (Exception,), {"__module__": "only_here"})
    raise module.Strange("never seen")


@pytest.mark.parametrize(
    ("target", "text"),
    [
        (throw_unpicklable, "ValueError.*it has a lock"),
        (throw_unknown_class, "Strange: never seen"),
        (sys.exit, "SystemExit"),
    ],
)
def test_an_error_that_cannot_travel_has_a_stand_in(workers, target, text):
    with pytest.raises(rpc.RemoteError, match=text):
        rpc.rpc_sync(1, target)
    assert rpc.rpc_sync(1, echo, (1,)) == 1


async def leave():
    sys.exit(3)


def test_exit_in_a_coroutine_spares_the_other_coroutines(workers):
    with pytest.raises(rpc.RemoteError, match="SystemExit"):
        rpc.rpc_sync(1, leave)
    assert rpc.rpc_sync(1, nap_then_double, (1,)) == 2


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_values_that_cannot_travel_fail_only_their_call(workers):
    with pytest.raises(TypeError, match="packing the result"):
        rpc.rpc_sync(1, threading.Lock)
    with pytest.raises(ValueError, match="not a number"):
        rpc.rpc_sync(1, echo, (Unloadable(),))
    with pytest.raises(ValueError, match="loading the reply of 'worker1'"):
        rpc.rpc_sync(1, Unloadable)
    with pytest.raises(rpc.RpcError, match="must return a future"):
        rpc.rpc_sync(1, async_execution(lambda: 3))
    assert rpc.rpc_sync(1, echo, (1,)) == 1


def test_a_module_that_the_callee_lacks_is_named(workers, monkeypatch):
    module = type(sys)("only_at_the_caller")
    exec("def function(): pass", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for call in (module.function,), (echo, (module.function,)):
        with pytest.raises(rpc.RpcError, match="only_at_the_caller"):
            rpc.rpc_sync(1, *call)


class Unprintable(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class NotAnErrorAfterAll(Exception):
    def __reduce__(self):
        return str, ("text",)


def throw_new(kind):
    raise kind


@pytest.mark.parametrize("kind", [Unprintable, NotAnErrorAfterAll])
def test_even_a_misbehaving_error_gets_a_reply(workers, kind):
    error = rpc.rpc_async(1, throw_new, (kind,), timeout=30).exception()
    assert kind.__name__ in str(error.__cause__)


class LoadFailed(Exception):
    pass


class Empty(Exception):
    def __len__(self):
        return 0


class KeepsALock(Exception):
    def __init__(self, code):
        self.code, self.lock = code, threading.Lock()

    def __reduce__(self):
        return KeepsALock, (self.code,)


def raise_from(make_cause):
    raise LoadFailed("outer") from make_cause()


def caught(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error


def raise_a_group():
    raise ExceptionGroup("all", [KeyError(1), caught(raise_from, OSError)]) from ValueError(2)


def test_a_cause_arrives_below_the_remote_traceback_also_through_a_relay(workers):
    def two_deep():
        return caught(raise_from, lambda: FileNotFoundError(2, "gone", "table.csv"))

    for call in (raise_from, (two_deep,)), (rpc.rpc_sync, (2, raise_from, (two_deep,))):
        remote = rpc.rpc_async(1, *call).exception().__cause__
        assert "worker1" in str(remote) and type(remote.__cause__) is LoadFailed
        assert remote.__cause__.__cause__.filename == "table.csv"


def test_the_members_of_a_group_keep_their_causes(workers):
    group = rpc.rpc_async(1, raise_a_group).exception()
    assert group.__cause__.__cause__.args == (2,)
    assert [type(each.__cause__) for each in group.exceptions] == [type(None), OSError]


@pytest.mark.parametrize("held", [threading.Lock, Unloadable])
def test_a_cause_that_cannot_travel_does_not_cost_the_error(workers, held):
    error = rpc.rpc_async(1, raise_from, (lambda: KeyError(held()),)).exception()
    assert type(error) is LoadFailed and type(error.__cause__.__cause__) is rpc.RemoteError
    assert "KeyError" in str(error.__cause__.__cause__)


def test_a_cause_of_a_class_of_the_script_arrives_as_that_class(launch):
    program = """
        import rpcfast as rpc

        class Missing(Exception):
            pass

        def fail():
            raise KeyError("outer") from Missing(7)

        with rpc.LocalCluster(1):
            cause = rpc.rpc_async(1, fail).exception().__cause__.__cause__
        assert type(cause) is Missing and cause.args == (7,), repr(cause)
    """
    launch.command(sys.executable, "-c", textwrap.dedent(program)).finish()


def test_causes_may_form_a_cycle(workers):
    def fail():
        first, second = KeyError(1), KeyError(2)
        second.__cause__ = first
        raise first from second

    error = rpc.rpc_async(1, fail).exception()
    assert error.__cause__.__cause__.args == (2,) and traceback.format_exception(error)


@pytest.mark.parametrize("make", [lambda: caught(json.loads, "{"), lambda: KeepsALock(3)])
def test_an_error_with_its_own_reduction_keeps_notes_and_attributes(workers, make):
    def fail():
        error = make()
        error.add_note("line 12")
        error.path, error.lineno = "orders.json", 12
        raise error

    error = rpc.rpc_async(1, fail).exception()
    assert type(error) is type(make()) and str(error) == str(make())
    assert (error.__notes__, error.path, error.lineno) == (["line 12"], "orders.json", 12)


def test_an_error_that_is_false_is_raised(workers):
    call = rpc.rpc_async(1, throw_new, (Empty,))
    plain = concurrent.futures.Future()
    plain.set_exception(Empty())
    for wait in (
        call.result,
        rpc.futures.to_concurrent(call).result,
        lambda: rpc.futures.wait_all([plain]),
    ):
        with pytest.raises(Empty):
            wait()


@pytest.mark.parametrize("holder", ["sys", "logging", "rpcfast"])
@pytest.mark.logs_errors("nobody looked")
def test_an_unread_failure_is_logged_cleanly_at_exit(launch, holder):
    program = f"""
        import logging, sys, rpcfast.futures
        logging.basicConfig(format="%(message)s", force=True)
        {holder}.kept = rpcfast.futures.Future()
        {holder}.kept.set_exception(KeyError("unread"))
    """
    lines = launch.script(program).finish().splitlines()
    assert lines == ["A future failed and nobody looked at its error", "KeyError: 'unread'"]


async def exit_in_a_task():
    async def leave():
        sys.exit(3)

    await asyncio.gather(leave())


async def async_echo(value):
    return value


def test_a_task_that_exits_leaves_other_async_handlers_working(workers):
    assert "SystemExit: 3" in str(rpc.rpc_async(1, exit_in_a_task).exception().__cause__)
    assert rpc.rpc_sync(1, async_echo, (1,)) == 1


class Changing:
    async def where(self):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls % 50 == 0:
            self.where = self.plain
        return threading.current_thread().name

    def plain(self):
        del self.where
        return threading.current_thread().name


def test_a_plain_handler_amid_a_run_of_async_ones_stays_off_their_loop(workers):
    changing = rpc.remote(1, Changing)

    async def main():
        return [await changing.rpc_async().where() for _ in range(20 * 51)]

    assert asyncio.run(main()) == (["rpcfast-asyncio"] * 50 + ["rpcfast-pool"]) * 20


def test_a_run_of_awaited_calls_lets_other_tasks_and_timers_go_on(workers):
    async def main():
        timer = asyncio.ensure_future(asyncio.sleep(0.05))
        while not timer.done():
            assert await rpc.rpc_async(1, async_echo, (1,)) == 1

    asyncio.run(main())


async def block_on_another_async_handler():
    return rpc.rpc_sync(1, async_echo, (1,), timeout=0.05)


def test_a_blocking_call_in_an_async_handler_is_blamed(workers):
    with pytest.raises(rpc.CallTimeout, match="Use `await`"):
        rpc.rpc_sync(1, block_on_another_async_handler)


class Failures(ExceptionGroup):
    def __new__(cls, errors, code):
        return super().__new__(cls, f"exit code {code}", errors)


def test_an_error_keeps_its_own_constructor_and_the_fields_that_were_set_later(workers):
    def fail():
        error = SyntaxError("bad")
        error.filename, error.lineno = "settings.cfg", 4
        raise Failures([error], 3)

    group = rpc.rpc_async(1, fail).exception()
    assert (type(group), group.message) == (Failures, "exit code 3")
    assert str(group.exceptions[0]) == "bad (settings.cfg, line 4)"
