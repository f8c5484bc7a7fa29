"""The rules of docs/sending-code.md. Each script tries many cases, since starting one is slow."""

import sys
import textwrap

PRELUDE = """
import dataclasses, enum, functools, importlib, os, pathlib, sys, threading
import rpcfast as rpc
from rpcfast.profiler import record_function

def there(function, *args):
    '''The second call is made once the worker has said what it has.'''
    first, second = (rpc.rpc_sync(1, function, args) for _ in range(2))
    assert first == second, (function, first, second)
    return first

def same(function, *args):
    assert there(function, *args) == function(*args), (function, there(function, *args))

def counts(function, *args):
    return [rpc.rpc_sync(1, function, args) for _ in range(3)]
"""


def script(launch, source):
    return launch.script(PRELUDE + textwrap.dedent(source)).finish()


def notebook(launch, source):
    return launch.command(sys.executable, "-c", PRELUDE + textwrap.dedent(source)).finish()


def test_no_difference_is_missed_in_a_script(launch):
    script(
        launch,
        """
        import inspect, types
        import numpy

        def scale(factor):
            def decorate(function):
                @functools.wraps(function)
                def scaled(x=1):
                    return numpy.sum(getattr(factor, "n", factor)) * function(x)
                return scaled
            return decorate

        class Factor:
            def __init__(self, n): self.n = n

        def number(x): return x
        plain = number
        def default(x=(1,)): return x
        def keyword(*, x=[1]): return x
        def signature(x): return x
        def annotated(x: int = 0): return annotated.__annotations__["x"]
        def tagged(): return tagged.tag
        tagged.tag = 1
        def zero(): return 0.0
        def helper(): return 1
        def outer(): return helper()
        def shadowed(): return abs(-1)
        @functools.lru_cache
        def cached(): return 1
        @record_function("old")
        def marked(): return 1
        class Plain:
            size = 1
        class Base:
            def value(self): return 1
        class Derived(Base): pass
        class Setter:
            @property
            def x(self): return self._x
            @x.setter
            def x(self, value): self._x = value
        class Colour(enum.Enum):
            RED = 1
        def assign(thing):
            thing.x = 1
            return thing.x

        BEFORE = scale(2), scale([2]), scale(Factor(2)), scale(numpy.array([2]))
        a, b, c, d = (wrap(lambda x: x) for wrap in BEFORE)
        for name in "abcd":
            globals()[name].__qualname__ = name

        if __name__ == "__main__":
            with rpc.LocalCluster(1):
                for function in a, b, c, d, default, keyword, annotated, tagged, zero, outer:
                    same(function)
                for function in shadowed, cached, marked:
                    same(function)
                for name, factor in zip("abcd", (3, [3], Factor(3), numpy.array([3]))):
                    globals()[name] = functools.wraps(globals()[name])(scale(factor)(plain))
                    assert there(globals()[name]) == 3

                default.__defaults__ = ((2,),)
                keyword.__kwdefaults__["x"].append(2)
                annotated.__annotations__["x"] = str
                tagged.tag = 2
                zero.__code__ = (lambda: -0.0).__code__
                def helper(): return 2
                def abs(x): return "ours"
                for function in default, keyword, annotated, tagged, outer, shadowed:
                    same(function)
                assert str(there(zero)) == "-0.0"
                def signature(*x): return x
                same(signature, 1)
                @functools.lru_cache
                def cached(): return 2
                @record_function("old")
                def marked(): return 2
                assert there(cached) == there(marked) == 2
                assert there(lambda f: f(), cached) == 2

                class Plain:
                    size = 2
                assert there(getattr, Plain(), "size") == 2
                assert there(lambda thing: thing.value(), Derived()) == 1
                Base.value = lambda self: 2
                assert there(lambda thing: thing.value(), Derived()) == 2
                same(assign, Setter())
                Setter.x = Setter.x.setter(lambda self, value: setattr(self, "_x", -value))
                same(assign, Setter())
                class Colour(enum.Enum):
                    RED = 2
                assert there(getattr, Colour.RED, "value") == 2
        """,
    )


def test_a_script_keeps_state_on_each_side(launch):
    script(
        launch,
        """
        SEEN, policy = [], None

        def counted(function):
            calls, cache, lock = 0, {}, threading.Lock()
            @functools.wraps(function)
            def wrapper(*args):
                nonlocal calls
                with lock:
                    calls += 1
                    cache[calls] = function(*args)
                return calls
            return wrapper

        @counted
        def tick(): pass

        def note(name):
            SEEN.append(name)
            return SEEN.count(name)

        @functools.lru_cache
        def cached(n): return note("cached")
        @record_function("marked")
        def marked(): return note("marked")
        @rpc.functions.async_execution
        def deferred():
            future = rpc.futures.Future()
            future.set_result(note("deferred"))
            return future

        def set_policy(function):
            global policy
            policy = function
        def act(): return policy()

        @dataclasses.dataclass
        class Ticket:
            tags: list = dataclasses.field(default_factory=list)
            issued = 0
            everyone = []
            price, sizes, pid = 1, [1], os.getpid()
            def __post_init__(self):
                Ticket.issued += 1
                self.everyone.append(1)
                self.seen = Ticket.issued, len(self.everyone), note("ticket")

        class Config:
            rate = 1

        if __name__ == "__main__":
            Config.rate = 2
            Ticket()
            with rpc.LocalCluster(1):
                assert counts(tick) == [1, 2, 3]
                assert tick() == 1
                assert counts(tick) == [4, 5, 6]
                assert counts(cached, 0) == [1, 1, 1]
                assert counts(marked) == counts(deferred) == [1, 2, 3]
                policy = int
                rpc.rpc_sync(1, set_policy, (str,))
                assert there(act) == ""

                for n in 1, 2, 3:
                    ticket = rpc.rpc_sync(1, Ticket)
                    assert (type(ticket), ticket.seen) == (Ticket, (n, n, n))
                    Ticket()
                assert there(getattr, Config, "rate") == 2
                for rate in 3, 1, 3:
                    Config.rate = rate
                    assert there(lambda: Config.rate) == rate
                Ticket.sizes.append(2)
                assert there(getattr, Ticket, "sizes") == [1, 2]
                assert there(getattr, Ticket, "pid") != os.getpid()
                assert rpc.rpc_sync(1, Ticket).seen == (4, 4, 4)
        """,
    )


def test_what_the_callee_redefines_is_not_run(launch):
    source = """
        def own(): return "shared"
        def helper(): return "shared"
        def outer(): return helper()
        def passed(): return helper()
        def call(function): return function()
        class Worker:
            rank = None
        def is_mine(cls): return cls is Worker, cls.rank

        rpc.init_rpc()
        Worker.rank = os.environ["RANK"]
        if Worker.rank == "1":
            def own(): return "the callee's"
            def helper(): return "the callee's"
        rpc.barrier()
        if Worker.rank == "0":
            assert there(own) == "shared"
            assert "has redefined helper" in str(rpc.rpc_async(1, outer).exception())
            import support
            support.eventually(lambda: not rpc.rpc_async(1, outer).exception())
            assert there(outer) == there(lambda function: function(), outer) == "shared"
            assert "has redefined" in str(rpc.rpc_async(1, call, (passed,)).exception())
            assert there(is_mine, Worker) == (True, "1")
        rpc.shutdown()
    """
    for process in launch.ranks(PRELUDE + textwrap.dedent(source), 2):
        process.finish()


def test_a_notebooks_class_is_defined_once_and_follows_changes(launch):
    notebook(
        launch,
        """
        import numpy

        class Ticket:
            issued, price, colour, log = 0, 1, "red", []
            def __init__(self):
                Ticket.issued += 1
                self.log.append(1)
                self.number = Ticket.issued
            def total(self): return self.price * STEP + TABLE[0]
        STEP, TABLE = 1, [0]

        def local():
            class Counter:
                made = 0
                def __init__(self):
                    type(self).made += 1
                    self.number = self.made
            return Counter

        with rpc.LocalCluster(2):
            for cls in Ticket, local():
                made = counts(cls)
                assert [(type(each), each.number) for each in made] == [(cls, n) for n in (1, 2, 3)]
            assert (Ticket.issued, Ticket.log, cls.made) == (0, [], 0)
            ticket, total, kept = Ticket(), Ticket.total, rpc.remote(1, Ticket)
            assert kept.to_here().number == 4
            assert there(lambda: len(Ticket.log)) == 4

            rpc.rpc_sync(1, setattr, (Ticket, "colour", "blue"))
            Ticket.price, STEP = 2, 3
            assert there(lambda each: each.total(), ticket) == 6
            TABLE[0] = 10
            assert there(lambda each: each.total(), ticket) == 16
            TABLE = numpy.zeros(1)
            for n in 1, 2:
                TABLE[0] = n
                assert there(lambda each: each.total(), ticket) == 6 + n
            assert there(getattr, Ticket, "colour") == "blue"
            assert (Ticket.colour, Ticket.total) == ("red", total)

            Ticket.extra = lambda self: "extra"
            assert there(lambda each: each.extra(), ticket) == kept.rpc_sync().extra() == "extra"
            del Ticket.extra
            assert not there(hasattr, Ticket, "extra")
            passed_on = rpc.rpc_sync(1, lambda t: rpc.rpc_sync(2, lambda x: x, (t,)), (ticket,))
            assert type(passed_on) is Ticket
            assert rpc.rpc_sync(1, Ticket).number == 5

            old = Ticket
            class Ticket:
                issued = 100
            assert there(getattr, Ticket, "issued") == 100
            assert there(getattr, old, "issued") == 5
        """,
    )


def test_what_a_notebook_defines_can_travel(launch):
    notebook(
        launch,
        """
        import abc, collections, datetime, typing

        @functools.lru_cache(maxsize=7)
        def ways(n): return 1 if n < 2 else ways(n - 1) + ways(n - 2)
        @functools.singledispatch
        def kind(x): return "other"
        @kind.register
        def _(x: int): return "int"
        @record_function("steps")
        def steps(n): return n and steps(n - 1) + 1
        @record_function("later")
        async def later(): return 5

        class Shape(abc.ABC):
            @abc.abstractmethod
            def area(self): ...
        T = typing.TypeVar("T")
        class Square(Shape, typing.Generic[T]):
            def area(self): return self.side ** 2
            @functools.cached_property
            def side(self): return 3
            @functools.cache
            def twice(self): return 2 * self.area()
            @functools.singledispatchmethod
            def kind(self, x): return "other"
            @kind.register
            def _(self, x: int): return "int"
            class Corner:
                pass

        class Coin(enum.Enum):
            DIME = ("dime", 10)
            TEN = ("dime", 10)
            def __init__(self, label, cents): self.cents = cents
        class Level(int, enum.Enum):
            def __new__(cls, value, label):
                member = int.__new__(cls, value * 2)
                member._value_, member.label = value, label
                return member
            LOW = 1, "low"
            @classmethod
            def _missing_(cls, value): return cls.LOW
        class Mode(enum.IntFlag):
            READ, WRITE = 1, 2
            BOTH = 3
            RUN = 4
        class Word(enum.StrEnum):
            YES = enum.auto()
        class Day(datetime.date, enum.Enum):
            FIRST = 2000, 1, 1
        class Pair(tuple, enum.Enum):
            ONE = (1, 2)
        @dataclasses.dataclass(slots=True, frozen=True)
        class Slim:
            x: int
        class Slotted:
            __slots__ = ("x", "__y")
            def __init__(self): self.x = self.__y = 1
        class Named(typing.NamedTuple):
            x: int = 1

        MODEL, count = None, 0
        def load(name):
            global MODEL
            MODEL = [name]
        def predict(): return MODEL
        def bump():
            global count
            count += 1
            return count

        with rpc.LocalCluster(1):
            same(ways, 60)
            assert there(lambda: ways.cache_info().maxsize) == 7
            assert (there(kind, 1), there(kind, ""), there(steps, 3)) == ("int", "other", 3)
            assert there(later) == 5
            same(lambda s: (s.twice(), s.kind(1), s.kind(""), isinstance(s, Shape)), Square())
            assert type(rpc.rpc_sync(1, Square.Corner)) is Square.Corner
            same(lambda coin: (coin.cents, coin is Coin.TEN, len(Coin)), Coin.DIME)
            same(lambda level: (level.label, level + 0, Level(9), level.value), Level.LOW)
            same(lambda mode: (mode | Mode.RUN, list(Mode), ~mode), Mode.READ)
            for value in Word.YES, Day.FIRST, Pair.ONE, Slim(1), Named(), Coin.DIME:
                assert there(lambda x: (x, repr(x)), value) == (value, repr(value))
            assert rpc.rpc_sync(1, Slotted)._Slotted__y == 1

            rpc.rpc_sync(1, load, ("large",))
            assert (there(predict), there(lambda: MODEL), MODEL) == (["large"], ["large"], None)
            assert counts(bump) == [1, 2, 3]
            count = 10
            assert counts(bump) == [11, 12, 13]
        """,
    )


def test_a_package_and_a_folder_keep_state_like_a_script(launch):
    source = """
        if __package__:
            from . import FIRST
        SEEN = []
        def count():
            SEEN.append(1)
            return len(SEEN)
        if __name__ == "__main__":
            with rpc.LocalCluster(1):
                print(counts(count))
    """
    package = launch.folder / "tool"
    package.mkdir()
    (package / "__init__.py").write_text("FIRST = 1")
    (package / "__main__.py").write_text(PRELUDE + textwrap.dedent(source))
    runs = [launch.command(sys.executable, *words) for words in (["-m", "tool"], ["tool"])]
    assert [run.finish() for run in runs] == ["[1, 2, 3]\n"] * 2


def test_children_follow_reloads_and_the_path(launch):
    (launch.folder / "rates.py").write_text("def rate(): return 1\n")
    (launch.folder / "bills.py").write_text("import rates\ndef bill(): return rates.rate()\n")
    output = script(
        launch,
        """
        import bills, cloudpickle, rates
        from rates import rate

        def direct(): return rate()

        if __name__ == "__main__":
            with rpc.LocalCluster(2):
                assert there(bills.bill) == there(direct) == rpc.rpc_sync(2, rates.rate) == 1
                pathlib.Path("rates.py").write_text("def rate(): return 2000\\n")
                importlib.reload(rates)
                assert there(lambda: rpc.rpc_sync(2, bills.bill)) == 2000
                assert there(bills.bill) == there(rates.rate) == 2000
                assert there(rate) == there(direct) == 1
                from rates import rate
                assert there(direct) == 2000

                pathlib.Path("rates.py").write_text("def rate(): return 30\\n")
                del sys.modules["rates"]
                import rates
                assert there(rates.rate) == 30

                os.mkdir("later")
                pathlib.Path("later/extra.py").write_text("N = 1\\ndef get(): return N\\n")
                sys.path.append("later")
                import extra
                extra.N = 2
                assert there(extra.get) == 1
                cloudpickle.register_pickle_by_value(extra)
                assert there(extra.get) == 2
                cloudpickle.unregister_pickle_by_value(extra)
                assert there(extra.get) == 1

            with rpc.Executor(1) as pool:
                assert pool.submit(rates.rate).result() == 30
                pathlib.Path("rates.py").write_text("def rate(): return 400\\n")
                importlib.reload(rates)
                os.mkdir("last")
                pathlib.Path("last/final.py").write_text("def get(): return 5\\n")
                sys.path.append("last")
                import final
                assert [pool.submit(each).result() for each in (rates.rate, final.get)] == [400, 5]
        """,
    )
    assert "stale" not in output


def test_stale_code_elsewhere_gets_a_warning(launch):
    for name in "rates", "early", "steady":
        (launch.folder / f"{name}.py").write_text("def rate(): return 1\n")
    source = """
        import early, rates, steady
        rpc.init_rpc()
        if os.environ["RANK"] == "0":
            same(steady.rate), same(rates.rate)
            for module in rates, early:
                pathlib.Path(module.__file__).write_text("def rate(): return 2000\\n")
                importlib.reload(module)
            assert there(rates.rate) == there(early.rate) == 1
        rpc.shutdown()
    """
    for process in launch.ranks(PRELUDE + textwrap.dedent(source), 2):
        output = process.finish()
        assert output.count("'rates' differs") == output.count("'early' differs") == 1
        assert "steady" not in output
