"""Programs that must show the same on a worker as they do when `run` is a local call.

Each has what stands at the top of a script, then a line of dashes, and then what stands under its
guard. `show` records a value.
"""

import textwrap

PRELUDE = """
import abc, argparse, collections, dataclasses, datetime, enum, functools, os, random, sys, types
import typing
"""

_CASES = {
    "a_global_that_main_sets": """
        rate = 1
        def price(amount): return amount * rate
        ---
        for rate in 2, 3:
            show(run(price, 10), run(lambda: (rate, price(1))))
    """,
    "changes_in_place": """
        import numpy
        config, options, names = {"deep": {"lr": 0}}, argparse.Namespace(depth=0), {"a"}
        small, large, queue = numpy.zeros(3), numpy.zeros(100_000), collections.deque()
        def look(): return config, options.depth, sorted(names), small[-1], large[-1], list(queue)
        ---
        for n in 1, 2:
            config["deep"]["lr"] = n
            show(run(look))
            options.depth = n
            show(run(look))
            names.add(str(n))
            show(run(look))
            small[-1] = n
            show(run(look))
            large[-1] = n
            show(run(look))
            queue.append(n)
            show(run(look))
    """,
    "an_equal_object_is_a_change": """
        seen, state = [], {"log": []}
        def note():
            seen.append(1), state["log"].append(1)
            return len(seen), len(state["log"])
        ---
        show(run(note), run(note))
        seen = []
        show(run(note))
        state["log"] = []
        show(run(note))
    """,
    "what_the_worker_keeps_lasts": """
        table, count, scale = {}, 0, 1
        def load():
            global model
            model = 5
            table.update(cat=model)
        def note(word):
            global count
            count += 1
            return table[word] * scale, model, count
        ---
        run(load)
        for scale in 1, 2:
            show(run(note, "cat"))
        count = 10
        show(run(note, "cat"))
        def note(word): return model + 1
        show(run(note, "cat"))
    """,
    "a_cell_that_is_run_again": """
        CELL = '''if True:
            SCALE = %d
            _table = None
            def look(i):
                global _table
                if _table is None: _table = [n * SCALE for n in range(4)]
                return _table[i]
        '''
        ---
        for scale in 1, 100:
            exec(CELL % scale, globals())
            show(run(look, 3))
    """,
    "a_deleted_global_and_a_shadowed_builtin": """
        extra = 1
        def look():
            try: return abs(-1), extra
            except NameError: return abs(-1), "gone"
        ---
        show(run(look))
        def abs(x): return "ours"
        del extra
        show(run(look))
        del abs
        show(run(look))
    """,
    "globals_that_share_objects": """
        first = second = []
        layer = {"weight": 1}
        model, optimizer = [layer], types.SimpleNamespace(parameters=[layer], lr=1)
        def step(): optimizer.parameters[0]["weight"] += optimizer.lr
        def weight(): return model[0]["weight"]
        def add():
            first.append(1)
            return first is second, len(second)
        ---
        show(run(add), run(weight))
        for optimizer.lr in 1, 10:
            run(step)
            show(run(weight))
        first = []
        show(run(add))
    """,
    "globals_that_are_named_at_run_time": """
        size = 1
        def look(name): return globals()[name], eval(name)
        ---
        for size in 2, 3:
            show(run(look, "size"))
    """,
    "state_in_a_closure_and_a_cache": """
        def counter():
            count = 0
            def add():
                nonlocal count
                count += 1
            return add, lambda: count
        add, read = counter()
        calls = []
        @functools.lru_cache(maxsize=7)
        def cached(n):
            calls.append(n)
            return len(calls)
        ---
        run(add), run(add)
        show(run(read), run(cached, 1), run(cached, 1), run(lambda: cached.cache_info().maxsize))
    """,
    "a_function_that_is_changed_in_place": """
        def default(x=(1,), *, y=[1]): return x, y, default.tag
        default.tag = 1
        def zero(): return 0.0
        table = {"zero": zero}
        def scale(factor):
            return lambda f: functools.wraps(f)(lambda: factor * f())
        @scale(2)
        def price(): return 1
        ---
        show(run(default), run(lambda: table["zero"]()), run(price))
        default.__defaults__, default.tag = ((2,),), 2
        default.__kwdefaults__["y"].append(2)
        zero.__code__ = (lambda: 5).__code__
        show(run(default), run(lambda: table["zero"]()), run(scale(3)(price.__wrapped__)))
    """,
    "sentinels": """
        UNSET = object()
        @dataclasses.dataclass
        class Query:
            path: str
            limit: object = UNSET
            tags: list = dataclasses.field(default_factory=list)
        def required():
            return [f.name for f in dataclasses.fields(Query) if f.default is dataclasses.MISSING]
        ---
        show(run(lambda: Query("").limit is UNSET), run(lambda x: x is UNSET, UNSET))
        show(run(required), run(lambda: UNSET) is UNSET, run(Query, "a").tags)
    """,
    "members_that_change": """
        class Trainer:
            lr, options, runs = 0.1, types.SimpleNamespace(depth=1), 0
            def go(self):
                Trainer.runs += 1
                return self.lr, self.options.depth, self.runs, getattr(self, "extra", None)
        class Fixed(Trainer):
            lr = 0.1
        ---
        for Trainer.lr in 0.2, 0.3:
            Trainer.options.depth += 1
            show(run(Trainer().go), run(Trainer.go, Fixed()))
        Trainer.extra = 1
        show(run(Trainer().go))
        del Trainer.extra
        show(run(Trainer().go))
        Trainer.go = lambda self: "new"
        show(run(lambda each: each.go(), Fixed()))
    """,
    "a_redefined_class_and_its_old_instances": """
        class Model:
            def score(self): return 1
        def use(model): return model.score(), isinstance(model, Model)
        ---
        old = Model()
        show(run(use, old))
        class Model:
            def score(self): return 1000
        show(run(use, Model()), run(use, old), type(run(type(old))) is type(old))
    """,
    "no_class_loses_its_state": """
        def make():
            class Counter:
                made = 0
                @classmethod
                def add(cls):
                    cls.made += 1
                    return cls.made
            return Counter
        ---
        kinds = [make() for _ in range(300)]
        show([{run(kind.add) for kind in kinds} for _ in range(2)])
    """,
    "hooks_of_classes_run_once": """
        class Meta(type):
            made = []
            def __init__(cls, name, *rest, **keywords):
                Meta.made.append(name)
        class Unit(metaclass=Meta):
            known = {}
            def __init_subclass__(cls, metres):
                cls.metres = metres
                Unit.known[cls.__name__] = cls
        class Mile(Unit, metres=1609):
            def __init__(self): super().__init__()
        ---
        show(run(lambda: Unit.known["Mile"]().metres), run(lambda: Meta.made))
        class Foot(Unit, metres=0.3): pass
        show(run(lambda foot: (foot.metres, sorted(Unit.known), Meta.made), Foot()))
    """,
    "an_instance_that_its_own_class_uses": """
        class Config:
            def check(self): return DEFAULT.loaded
            def __getstate__(self): return {"n": 1}
            def __setstate__(self, state): self.loaded = True
            loaded = True
        DEFAULT = Config()
        Config.loaded, DEFAULT.loaded = False, True
        ---
        show(run(Config.check, Config()))
    """,
    "descriptors_and_dispatch": """
        @functools.singledispatch
        def kind(x): return "other"
        class Shape(abc.ABC):
            @abc.abstractmethod
            def area(self): ...
        Shape.register(int)
        T = typing.TypeVar("T")
        Side = typing.NewType("Side", int)
        class Square(Shape, typing.Generic[T]):
            def area(self) -> Side: return self.side ** 2
            @functools.cached_property
            def side(self): return Side(3)
            @property
            def twice(self): return 2 * self.area()
            @staticmethod
            def corners(): return 4
            @functools.singledispatchmethod
            def kind(self, x): return "other"
            @kind.register
            def _(self, x: int): return "int"
            class Corner: pass
        def abstract():
            try: Shape()
            except TypeError: return isinstance(1, Shape)
        ---
        show(run(kind, 1), run(lambda s: (s.twice, s.kind(1), s.kind("")), Square()))
        kind.register(int, lambda x: "int")
        show(run(kind, 1), run(Square.corners), run(abstract))
        show(run(lambda: Square[int].__args__), type(run(Square.Corner)) is Square.Corner)
    """,
    "enums": """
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
            READ, WRITE, BOTH, RUN = 1, 2, 3, 4
        class Word(enum.StrEnum):
            YES = enum.auto()
        class Day(datetime.date, enum.Enum):
            FIRST = 2000, 1, 1
        class Pair(tuple, enum.Enum):
            ONE = (1, 2)
        ---
        show(run(lambda coin: (coin.cents, coin is Coin.TEN, len(Coin)), Coin.DIME))
        Coin.DIME.cents = 11
        show(run(lambda coin: coin.cents, Coin.DIME))
        show(run(lambda level: (level.label, level + 0, Level(9), level.value), Level.LOW))
        show(run(lambda mode: (mode | Mode.RUN, list(Mode), ~mode), Mode.READ))
        for value in Word.YES, Day.FIRST, Pair.ONE, Coin.DIME:
            show(run(lambda x: (repr(x), str(x)), value), run(lambda x: x, value) is value)
    """,
    "records": """
        @dataclasses.dataclass(slots=True, frozen=True)
        class Slim:
            x: int
        class Slotted:
            __slots__ = ("x", "__y")
            def __init__(self): self.x = self.__y = 1
        class Named(typing.NamedTuple):
            x: int = 1
        class Row(typing.TypedDict):
            x: int
        class Oops(Exception):
            pass
        def fail(): raise Oops(1)
        ---
        for value in Slim(1), Named():
            show(run(lambda x: (repr(x), hash(x), hasattr(x, "__dict__")), value))
            show(run(lambda x: x, value) == value)
        show(run(Slotted)._Slotted__y, run(lambda: Row(x=1)))
        try: run(fail)
        except Oops as error: show(error.args)
    """,
    "a_generator_goes_on": """
        import numpy
        from random import random as draw, seed
        dice, bits = random.Random(0), numpy.random.default_rng(0)
        def roll(): return dice.random(), bits.random()
        def seeded():
            random.seed(1)
            return draw()
        ---
        show([run(roll) for _ in range(3)], run(seeded))
        dice = random.Random(1)
        show(run(roll))
        dice.seed(7)
        show(run(roll))
    """,
    "a_cache_follows_what_it_was_computed_from": """
        rate = 1
        def helper(): return rate
        @functools.cache
        def price(n): return n * helper()
        ---
        show(run(price, 2))
        rate = 10
        price.cache_clear()
        show(run(price, 2))
    """,
    "subclasses_and_a_singleton": """
        class Plugin:
            only = None
            def __new__(cls):
                Plugin.only = Plugin.only or super().__new__(cls)
                return Plugin.only
        def plugins(): return sorted(each.__name__ for each in Plugin.__subclasses__())
        ---
        Plugin()
        class First(Plugin): pass
        show(run(plugins), run(lambda: Plugin() is Plugin.only))
        class Second(Plugin): pass
        show(run(plugins))
    """,
    "a_default_that_is_a_global": """
        AUTO, SHAPE = "auto mode", (3, 4)
        def is_default(mode=AUTO, *, shape=SHAPE): return mode is AUTO, shape is SHAPE, mode
        ---
        show(run(is_default))
        AUTO = "other mode"
        show(run(is_default))
    """,
    "a_cache_under_a_decorator": """
        rate = 1
        class Prices:
            @staticmethod
            @functools.cache
            def now() -> int: return rate
        ---
        for rate in 2, 3:
            Prices.now.cache_clear()
            show(run(lambda: Prices.now()), typing.get_type_hints(Prices.now))
    """,
    "an_object_that_changes_its_class": """
        class Old: version = 1
        class New: version = 2
        thing = Old()
        def version(): return thing.version
        ---
        show(run(version))
        thing.__class__ = New
        show(run(version))
    """,
    "a_class_that_gains_relatives": """
        class Shape(abc.ABC): pass
        class Blob: pass
        class Old: version = 1
        class New: version = 2
        class Child(Old): pass
        def look(): return isinstance(Blob(), Shape), Child.version
        ---
        show(run(look))
        Shape.register(Blob)
        show(run(look))
        Child.__bases__ = (New,)
        show(run(look))
    """,
    "objects_of_libraries": """
        from os import environ
        class Mode(enum.Flag, boundary=enum.KEEP):
            READ = 1
        ---
        show(run(lambda: (environ is os.environ, Mode(4).value)))
    """,
    "submodules": """
        import xml.dom.minidom
        def parse(): return xml.dom.minidom.parseString("<a/>").firstChild.tagName
        ---
        show(run(parse))
    """,
    "a_function_that_comes_back": """
        offset = 1
        def shift(x): return x + offset
        def pick(n): return shift, lambda: n + offset
        ---
        same, made = run(pick, 5)
        offset = 2
        show(same is shift, made())
    """,
}
CASES = {name: tuple(textwrap.dedent(source).split("---\n")) for name, source in _CASES.items()}


def shown(top, body, run):
    """What a program shows when it is typed into a new notebook."""
    values = []
    variables = {"__name__": "__main__", "run": run, "show": lambda *x: values.append(repr(x))}
    exec(PRELUDE + top + body, variables)
    return values


def locally(function, *args):
    return function(*args)
