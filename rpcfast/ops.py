"""A registry of named operators with overloads. Dispatch through it is observed.

Any thread may register and call. An operator's overloads are an immutable tuple, replaced on each
change together with its cache of choices.
"""

import inspect
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from rpcfast._core import Dispatcher, observe_operator
from rpcfast._observe.overloads import Overload, choose
from rpcfast.errors import RpcError

__all__ = ["DispatchError", "Operator", "get", "register", "unregister"]

_F = TypeVar("_F", bound=Callable[..., Any])
_NAME = re.compile(r"(\w+::\w+)(?:\.(\w+))?")
_SIGNATURE = inspect.signature(lambda *args, **kwargs: None)

_lock = threading.RLock()
_registry: dict[str, tuple[tuple[Overload, ...], dict[Any, Callable[..., Any]]]] = {}


class DispatchError(RpcError, TypeError):
    """No overload of an operator fits the arguments, or several fit equally well."""


class Operator(Dispatcher):
    """An operator by name. It is looked up at each call, so it can be a remote call's target."""

    def __init__(self, name: str) -> None:
        super().__init__(_registry, *_split(name))
        self.name = self.__name__ = self.__qualname__ = name
        self.__signature__ = _SIGNATURE  # which `inspect` cannot read from a compiled call

    def __repr__(self) -> str:
        return f"<Operator {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return get, (self.name,)

    def _choose(
        self, overloads: tuple[Overload, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[..., Any]:
        candidates = [each for each in overloads if self._overload in ("", each.name)]
        if not candidates:
            known = [each.describe(self._base) for each in overloads] or sorted(_registry)
            raise DispatchError(
                f"No operator {self.name} is registered in this process. Import the module that "
                f"registers it. Registered: {', '.join(known) or 'none'}."
            )
        best, reasons = choose(candidates, args, kwargs)
        if len(best) == 1:
            return best[0].function
        given = [type(each).__name__ for each in args]
        given += [f"{name}={type(each).__name__}" for name, each in kwargs.items()]
        call = f"{self.name}({', '.join(given)})"
        if best:
            tied = "".join(sorted(f"\n  {each.describe(self._base)}" for each in best))
            raise DispatchError(f"{call} fits these equally well; ask for one by name:{tied}")
        lines = sorted(f"\n  {each.describe(self._base)}: {why}" for each, why in reasons)
        raise DispatchError(f"No overload fits {call}:{''.join(lines)}")


def _split(name: str) -> tuple[str, str]:
    if not isinstance(name, str):
        raise TypeError(f"An operator's name must be a str, not {name!r}")
    match = _NAME.fullmatch(name)
    if match is None:
        raise ValueError(f"An operator is named like 'lib::add' or 'lib::add.array', not {name!r}")
    return match[1], match[2] or ""


def get(name: str) -> Operator:
    """Return "lib::add", which chooses among its overloads, or just "lib::add.array"."""
    return Operator(name)


def register(
    name: str,
    *,
    fallback: bool = False,
    observed: bool = True,
    flops: Callable[..., float] | None = None,
) -> Callable[[_F], _F]:
    """Decorator: add the function as an overload, to be chosen by its annotations.

    A `fallback` runs only when no other overload fits. `flops` takes the function's arguments.
    A name can be registered again only by a new version of the same function, as in a notebook.
    """
    base, overload_name = _split(name)
    if flops is not None and not callable(flops):
        raise TypeError(f"flops must be a function of the operator's arguments, not {flops!r}")

    def add(function: _F) -> _F:
        if not callable(function):
            raise TypeError(f"An operator must be callable, not {function!r}")
        entry = observe_operator(function, base, overload_name, flops) if observed else function
        new = Overload(overload_name, function, entry, observed, fallback)
        with _lock:
            kept = []
            for old in _registry.get(base, ((), {}))[0]:
                if old.name != new.name:
                    kept.append(old)
                elif not new.is_version_of(old):
                    raise ValueError(f"{name} is taken by {old.origin}. Unregister that first.")
            if fallback and any(each.is_fallback for each in kept):
                raise ValueError(f"{base} has a fallback already")
            _registry[base] = (*kept, new), {}
        return function

    return add


def unregister(name: str) -> None:
    """Remove the overload "lib::add.array", or all of "lib::add"."""
    base, overload_name = _split(name)
    with _lock:
        overloads = _registry.get(base, ((), {}))[0]
        kept = tuple(each for each in overloads if overload_name not in ("", each.name))
        if len(kept) == len(overloads):
            raise ValueError(f"No operator {name} is registered")
        if kept:
            _registry[base] = kept, {}
        else:
            del _registry[base]
