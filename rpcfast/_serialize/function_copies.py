"""Sends functions, and what decorators make of them, by value where cloudpickle is not enough.

A copy of a function has its own copy of the globals that it uses. But a *variable*, a global of
`__main__` that a function which was sent assigns, must outlast the call. So the copies that use
one share their globals with all such copies from the same sender, and the sender's value of a
variable is taken only when the sender has changed it.
"""

import builtins
import functools
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

from rpcfast._serialize import bytecode, code_updates, names, walks

_variables: set[str] = set()
_shared: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}  # globals and stamps, by sender


def reduce_function(function: FunctionType, reduction: Any) -> Any:
    """`reduction` is cloudpickle's."""
    if reduction is NotImplemented:
        return reduction
    if walks.is_dispatcher(function):  # its closure has a cache of weak references
        return _reduce_dispatcher(functools.singledispatch, function)
    if function.__globals__.get("__name__") not in names.MAIN_MODULES:
        return reduction
    _find_variables(function)
    used = bytecode.globals_of(function.__code__).used & _variables
    if not used:
        return reduction
    _, (code, base_globals, _, _, closure), state, _, _, set_state = reduction
    values = function.__globals__
    stamps = {name: _stamp(values[name]) for name in used if name in values}
    sender = code_updates.identity()
    arguments = sender, code, base_globals, closure
    return _new_function, arguments, (sender, stamps, set_state, state), None, None, _fill_function


def _find_variables(function: FunctionType) -> None:
    """Look ahead, since a function is made before those that it calls."""
    pending, seen = [function], {id(function)}
    for each in pending:
        used, assigned = bytecode.globals_of(each.__code__)
        _variables.update(assigned)
        for value in filter(callable, map(each.__globals__.get, used)):
            for member in list(vars(value).values()) if names.is_main_class(value) else [value]:
                for inner in walks.functions_in(member):
                    if id(inner) not in seen and inner.__globals__ is function.__globals__:
                        seen.add(id(inner))
                        pending.append(inner)


def _stamp(value: Any) -> Any:
    return [bytecode.digest_of(value)] if type(value) in walks.CONSTANTS else id(value)


def _new_function(sender: int, code: Any, base_globals: dict[str, Any], closure: Any) -> Any:
    fresh: Any = {**base_globals, "__builtins__": vars(builtins)}, {}
    return FunctionType(code, _shared.setdefault(sender, fresh)[0], None, None, closure)


def _fill_function(function: FunctionType, details: Any) -> None:
    sender, stamps, set_state, state = details
    taken = _shared[sender][1]
    for name, stamp in stamps.items():
        if name in taken and taken[name] == stamp:
            state[1]["__globals__"].pop(name, None)
    set_state(function, state)
    taken.update(stamps)


def reduce_wrapper(wrapper: Any) -> Any:
    """For an object that stands in for a function, and that no name leads to on the receiver."""
    if hasattr(type(wrapper), "_reduce_by_value"):
        return wrapper._reduce_by_value()
    if type(wrapper) is type(functools.cache(len)):
        attributes = {k: v for k, v in vars(wrapper).items() if k != "cache_parameters"}
        return _cached, (wrapper.__wrapped__, wrapper.cache_parameters()), attributes
    reduction = wrapper.__reduce_ex__(5)
    if isinstance(reduction, str) and getattr(wrapper, "__module__", None) in names.MAIN_MODULES:
        raise pickle.PicklingError(f"a {type(wrapper).__name__} can be pickled only by its name")
    return reduction


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_cached_property(descriptor: Any) -> Any:
    """Before Python 3.12 it holds a lock."""
    attributes = {name: value for name, value in vars(descriptor).items() if name != "lock"}
    return functools.cached_property, (descriptor.func,), attributes


def _reduce_dispatcher(make: Any, dispatcher: Any) -> Any:
    return make, (dispatcher.__wrapped__,), dict(dispatcher.registry), None, None, _register


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


REDUCERS: dict[type, Callable[[Any], Any]] = {
    functools.cached_property: _reduce_cached_property,
    functools.singledispatchmethod: lambda method: _reduce_dispatcher(
        type(method), method.dispatcher
    ),
}
