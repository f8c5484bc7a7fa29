"""Says which global or argument cannot be sent, and what to do about it."""

import inspect
import pickle
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, NoReturn

from rpcfast._code import names
from rpcfast.errors import RpcError

_OPERATIONS = (
    "getattribute setattr delattr get call bool len iter next reversed contains getitem setitem "
    "delitem enter exit aenter aexit aiter await eq ne lt le gt ge hash str format int float index "
    "fspath neg abs add sub mul matmul truediv floordiv mod pow and or xor radd rsub rmul rmatmul "
    "rtruediv rfloordiv rmod rpow rand ror rxor instancecheck subclasscheck mro_entries"
)
_SEARCHED_OBJECTS = 10_000


def placeholder(error: Exception) -> Any:
    """Stands for a value that could not be brought, and raises when it is used.

    Code may name a global on a path that it never takes on a worker, and must then still run.
    """

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RpcError(str(error)) from error.__cause__

    methods: dict[str, Any] = {f"__{name}__": refuse for name in _OPERATIONS.split()}
    methods |= {"__repr__": refuse, "__reduce_ex__": refuse}
    # A function of C code reports only the name of the type.
    return type(f"<{str(error).partition('. ')[0]}>", (Unsendable,), methods)()


class Unsendable:
    __slots__ = ()


def global_error(label: str, left_out: tuple[tuple[str, str], ...]) -> RpcError:
    kind, cause = left_out[0]
    return RpcError(
        f"Cannot send {label}: a {kind} in it cannot be pickled ({cause}). Create it on the "
        "worker, inside the function or in an initializer, or keep it in a module."
    )


def name_argument(
    error: Exception, function: Any, args: Any, kwargs: Any, pickle_alone: Callable[[Any], object]
) -> None:
    """Add to a pickler's error where among a call's arguments its cause is."""
    if not isinstance(error, TypeError | pickle.PicklingError | RuntimeError | ValueError):
        return
    if isinstance(error, RpcError | RecursionError) or len(error.args) != 1:
        return
    labelled = [*zip(_parameters(function), args, strict=False), *(kwargs or {}).items()]
    candidates = [(f"the argument {name}", value) for name, value in labelled]
    path, budget, seen = "", _SEARCHED_OBJECTS, set()
    steps: Iterator[tuple[str, Any]] = iter([*candidates, ("the function", function)])
    while (step := next(steps, None)) is not None and (budget := budget - 1):
        if id(step[1]) not in seen and _fails(pickle_alone, step[1]):
            seen.add(id(step[1]))
            path, steps = path + step[0], _parts(step[1])
    if path:
        advice = "Create it on the worker, or leave it out with __getstate__."
        error.args = (f"Cannot send {path}: {error.args[0]}. {advice}",)


def _parameters(function: Any) -> Iterator[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # it is written in C, or supplied by the callee
        parameters = []
    named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    yield from named
    yield from (f"args[{index}]" for index in range(len(named), 1 << 30))


def _fails(pickle_alone: Callable[[Any], object], value: Any) -> bool:
    try:
        pickle_alone(value)
    except Exception:
        return True
    return False


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", each) for key, each in list(value.items()))
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", each) for index, each in enumerate(value))
    elif isinstance(value, MethodType):
        yield "'s self", value.__self__
    elif isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((f"'s variable {name}", cell) for name, cell in cells)
    elif isinstance(value, CellType):
        yield "", value.cell_contents
    fields = dict(names.fields_of(value))
    fields |= {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    yield from ((f".{name}", each) for name, each in fields.items())
