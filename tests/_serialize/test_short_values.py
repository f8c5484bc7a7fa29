"""Short plain values have a format of their own, and arrive as they would through pickle."""

import datetime
import decimal
import enum
import functools
import pathlib
import pickle
import random
import sys
import typing

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import echo

import rpcfast as rpc
from rpcfast._rpc.agent import current_agent

ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([2**63 - 1, 2**63, -(2**63), -(2**63) - 1]),
    st.floats(),
    st.text(),
    st.binary(),
)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(ATOMS, inner),
    max_leaves=20,
)


@given(VALUES)
def test_any_plain_value_arrives_as_it_was(workers, value):
    assert repr(rpc.rpc_sync(1, echo, (value,))) == repr(value)


def test_values_around_the_limits(workers):
    nested = functools.reduce(lambda inner, _: [inner], range(15), [])
    for size in range(4070, 4100):
        nested = [nested]
        for value in "x" * size, bytes(size), [None] * size, [0.5] * (size // 9), nested:
            assert rpc.rpc_sync(1, echo, (value,)) == value


def test_arrays_and_bytes_around_the_capacity(workers):
    for size in range(49_120, 49_160):
        array = numpy.arange(size).astype("u1")
        for value in array, array.tobytes(), (array[:30_000], array[30_000:]):
            assert pickle.dumps(rpc.rpc_sync(1, echo, (value,)), 4) == pickle.dumps(value, 4)
    assert list(rpc.stream(1, iter, ([bytes(40_000), b"a"] * 2,))) == [bytes(40_000), b"a"] * 2


def test_damaged_bytes_give_a_value_or_an_error(workers, long):
    packer, chance, refused = current_agent().packer, random.Random(0), 0
    rpc.rpc_sync(1, echo, (numpy.ones(1),))  # numpy's values are short from then on
    value = {1: [None, True, 2.5, "é"], (): (b"ab", numpy.int16(3), numpy.ones((2, 0, 3), "f4"))}
    good = packer.capture([value, numpy.True_, numpy.arange(3, dtype="u1")])
    for size in range(1, len(good)):
        with pytest.raises(ValueError, match="cut off"):
            packer.restore(good[:size])
    for _ in range(1_000_000 if long else 8000):
        damaged = bytearray(good + chance.randbytes(chance.choice([0, 300])))
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(1, len(good))] = chance.choice([*range(16), 128, 255])
        try:
            loaded = packer.restore(bytes(damaged))
        except (ValueError, TypeError):  # the second for a key that cannot be hashed
            refused += 1
        else:
            assert repr(packer.restore(packer.capture(loaded))) == repr(loaded)
    assert refused > 1000


def test_shared_containers_stay_shared(workers):
    for shared in [], {}, (1, 2), numpy.ones(2), numpy.ones(2):
        first, second = rpc.rpc_sync(1, echo, ([shared, shared],))
        assert first is second
    cycle = []
    cycle.append(cycle)
    arrived = rpc.rpc_sync(1, echo, (cycle,))
    assert arrived[0] is arrived


class Point(typing.NamedTuple):
    x: object


class Mode(enum.Flag):
    READ, WRITE = 1, 2


EVERYDAY = [
    *(numpy.dtype(code).type(1) for code in "?bBhHiIlLqQefdgF"),
    *(numpy.arange(6).astype(code).reshape(2, 3) for code in ("?", "l", "e", ">i4", "M8[s]", "U2")),
    numpy.uint64(2**64 - 1),
    numpy.array(2.5),
    numpy.zeros((0, 3)),
    numpy.zeros((0, 70_000)),
    numpy.ones((2, 3)).T,
    numpy.arange(9)[::2],
    numpy.zeros(2, numpy.dtype("f4", metadata={"unit": "m"})),
    "\ud800 is alone",
    datetime.date(2020, 1, 2),
    datetime.datetime(2020, 1, 2, 3, fold=1),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
    datetime.timedelta(1, 2, 3),
    decimal.Decimal("1.10"),
    pathlib.Path("/a b/c"),
    range(1, 9, 2),
    slice(None, bytearray(b"a")),
    Point(1),
    Point(bytearray(b"a")),
    Mode.READ,
    Mode.READ | Mode.WRITE,
]


@pytest.mark.parametrize("value", EVERYDAY, ids=ascii)
def test_an_everyday_value_arrives_as_it_would_through_pickle(workers, value):
    for _ in range(2):  # a type is learnt the first time
        (arrived,) = rpc.rpc_sync(1, echo, ([value],))
        assert (type(arrived), repr(arrived)) == (type(value), repr(value))
        if isinstance(value, numpy.ndarray):
            assert (arrived.flags.writeable, arrived.dtype.metadata) == (True, value.dtype.metadata)


def test_a_caller_without_numpy_gets_an_array(launch):
    program = """if True:
        import rpcfast as rpc
        with rpc.LocalCluster(1):
            ones = "__import__('numpy').ones(2)"
            rpc.rpc_sync(1, eval, (f"__import__('rpcfast').rpc_sync(1, len, ({ones},))",))
            print(rpc.rpc_sync(1, eval, (ones,)))
    """
    assert launch.command(sys.executable, "-c", program).finish() == "[1. 1.]\n"


def arguments(*args, **kwargs):
    return args, kwargs


def test_a_partial_keeps_the_order_of_its_arguments(workers):
    function = functools.partial(arguments, 1, a=1, b=1)
    assert rpc.rpc_sync(1, function, (2,), {"b": 2}) == function(2, b=2)
    (future,) = rpc.broadcast([rpc.remote(1, int)], function, (2,))
    assert future.wait() == function(0, 2)
