"""Short plain values have a format of their own, and arrive as they would through pickle."""

from hypothesis import given
from hypothesis import strategies as st
from support import echo

import rpcfast as rpc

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
    nested = []
    for size in range(490, 520):
        nested = [nested]
        for value in "x" * size, bytes(size), [None] * size, [0.5] * (size // 9), nested:
            assert rpc.rpc_sync(1, echo, (value,)) == value


def test_shared_containers_stay_shared(workers):
    for shared in [], {}, (1, 2):
        first, second = rpc.rpc_sync(1, echo, ([shared, shared],))
        assert first is second
    cycle = []
    cycle.append(cycle)
    arrived = rpc.rpc_sync(1, echo, (cycle,))
    assert arrived[0] is arrived
