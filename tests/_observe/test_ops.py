import inspect
import itertools
import numbers
import pickle
from collections.abc import Sequence
from typing import Literal

import pytest

from rpcfast import observers, ops
from rpcfast.profiler import profile

op = ops.get("test::op")


@pytest.fixture(autouse=True)
def _forget_the_operator():
    yield
    ops.register("test::op.last")(len)
    ops.unregister("test::op")


def register(name, *hints, **settings):
    """Register an overload with these annotations, which returns its own name."""
    parameters = ", ".join(f"p{index}: hints[{index}]" for index in range(len(hints)))
    scope = {"hints": hints}
    exec(f"def {name}({parameters}): return {name!r}", scope)
    ops.register(f"test::op.{name}", **settings)(scope[name])


def test_the_most_specific_overload_wins_in_any_order():
    hints = {"any": object, "real": numbers.Real, "int": int, "bool": bool, "either": int | str}
    for order in itertools.permutations(hints):
        for name in order:
            register(name, hints[name])
        assert [op(each) for each in (True, 1, 1.5, "s", None)] == [
            "bool",
            "int",
            "real",
            "either",
            "any",
        ]
        ops.unregister("test::op")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1, "float"),
        ([1], "ints"),
        (["a"], "list"),
        ((1, "a"), "pair"),
        ((1,), "sequence"),
        ("x", "x"),
        ("y", "sequence"),
        ({"a": 1}, "counts"),
        (None, "none"),
    ],
)
def test_kinds_of_annotation(value, expected):
    hints = {
        "float": float,
        "ints": list[int],
        "list": list,
        "pair": tuple[int, str],
        "none": None,
        "sequence": Sequence[int],
        "x": Literal["x"],
        "counts": "dict[str, int]",
    }
    for name, hint in hints.items():
        register(name, hint)
    op([2])
    assert op(value) == expected


def test_an_exact_type_beats_a_promotion():
    register("float", float)
    register("int", int)
    assert (op(1), op(1.0), op(p0=1)) == ("int", "float", "int")


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_at_equal_fit_the_observed_overload_wins(order):
    for observed in order:
        register(f"is_{observed}", int, observed=observed)
    register("narrow", bool, observed=False)
    seen = []
    with observers.add(seen.append, scopes="operator"):
        assert (op(1), op(True)) == ("is_True", "narrow")
    assert [(each.name, each.overload) for each in seen] == [("test::op", "is_True")]


def test_a_tie_is_an_error_and_an_overload_can_be_named():
    register("left", int, object)
    register("right", object, int)
    with pytest.raises(ops.DispatchError, match=r"(?s)equally.*op\.left.*op\.right"):
        op(1, 1)
    assert ops.get("test::op.right")(1, 1) == "right"


def test_no_match_lists_each_candidate_and_why():
    register("int", int)
    register("two", str, str)
    with pytest.raises(TypeError) as caught:
        op("s")
    assert "test::op.int(p0: int): p0 must be int, not str" in str(caught.value)
    assert "test::op.two(p0: str, p1: str): missing a required argument" in str(caught.value)
    with pytest.raises(ops.DispatchError, match="No operator test::other"):
        ops.get("test::other")()


def test_the_fallback_comes_last_and_hides_no_error():
    register("generic", int, fallback=True)
    assert op(1) == "generic"

    @ops.register("test::op.any")
    def broken(value):
        raise TypeError("from inside")

    with pytest.raises(TypeError, match=r"^from inside$"):
        op(1)
    ops.unregister("test::op.any")
    assert op(1) == "generic"


def test_declared_flops_reach_the_profile():
    ops.register("test::op.sum", flops=lambda values: len(values))(lambda values: sum(values))
    with profile(with_flops=True, torch_ops=False) as prof:
        assert pickle.loads(pickle.dumps(op))([1, 2, 3]) == 6
    (event,) = prof.events()
    assert (event.name, event.overload_name, event.flops) == ("test::op", "sum", 3)


def test_an_operator_has_a_signature():
    assert str(inspect.signature(ops.get("lib::any"))) == "(*args, **kwargs)"


def test_bad_registrations():
    with pytest.raises(ValueError, match="named like"):
        ops.register("add")
    register("one", int, fallback=True)
    register("one", str, fallback=True)
    assert op("s") == "one"
    with pytest.raises(ValueError, match="is taken"):
        ops.register("test::op.one")(len)
    with pytest.raises(ValueError, match="fallback already"):
        register("two", int, fallback=True)
    with pytest.raises(TypeError, match="Missing"):
        register("three", "Missing")
    with pytest.raises(ValueError, match="No operator"):
        ops.unregister("test::op.four")
