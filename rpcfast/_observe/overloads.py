"""Decides which overloads fit some arguments, and which of them is the most specific.

Fits are compared argument by argument, never by order of registration. One overload beats another
if it is at least as narrow for every argument and narrower for one.
"""

import inspect
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

_EMPTY = inspect.Parameter.empty
_PROMOTIONS: dict[Any, tuple[type, ...]] = {float: (int,), complex: (int, float)}
_COLLECTIONS = (list, set, frozenset, tuple, dict)


def _options(hint: Any) -> list[Any]:
    """The alternatives that an annotation allows, each a class or a parameterized type."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any or hint is _EMPTY:
        return [object]
    if hint is None:
        return [types.NoneType]
    if origin is typing.Union or origin is types.UnionType:
        return [option for part in parts for option in _options(part)]
    if origin is typing.Annotated:
        return _options(parts[0])
    if origin is typing.Literal:
        return [typing.Literal[part] for part in parts]
    if isinstance(hint, typing.TypeVar):
        return [
            each
            for part in hint.__constraints__ or [hint.__bound__ or Any]
            for each in _options(part)
        ]
    for link in "__supertype__", "__value__":  # NewType, and the `type` statement
        if hasattr(hint, link) and not isinstance(hint, type):
            return _options(getattr(hint, link))
    if origin in _COLLECTIONS and parts:
        for part in parts:
            if part is not ...:
                _options(part)
        return [hint]
    cls = origin or hint
    try:
        isinstance(None, cls)
    except TypeError as error:
        raise TypeError(f"An operator cannot be chosen by the annotation {hint!r}") from error
    return [cls]


def _accepts(option: Any, value: Any) -> bool:
    origin, parts = typing.get_origin(option), typing.get_args(option)
    if origin is None:
        return isinstance(value, (option, *_PROMOTIONS.get(option, ())))
    if origin is typing.Literal:
        return type(value) is type(parts[0]) and value == parts[0]
    if not isinstance(value, origin):
        return False
    if origin is dict:
        pairs = [
            (part, each) for item in value.items() for part, each in zip(parts, item, strict=False)
        ]
    elif origin is tuple and parts[-1] is not ...:
        if len(value) != len(parts):
            return False
        pairs = list(zip(parts, value, strict=True))
    else:
        pairs = [(parts[0], each) for each in value]
    options = {id(part): _options(part) for part in parts if part is not ...}
    return all(any(_accepts(one, each) for one in options[id(part)]) for part, each in pairs)


def _within(narrow: Any, wide: Any) -> bool:
    """Whether all that the option `narrow` allows, the option `wide` allows too."""
    origin, parts = typing.get_origin(narrow), typing.get_args(narrow)
    if narrow == wide:
        return True
    if origin is typing.Literal:
        return _accepts(wide, parts[0])
    if typing.get_origin(wide) is None:
        try:
            return issubclass(origin or narrow, (wide, *_PROMOTIONS.get(wide, ())))
        except TypeError:  # a protocol with data members can test instances only
            return False
    if origin is not typing.get_origin(wide):
        return False
    wide_parts = typing.get_args(wide)
    if wide_parts[-1] is ...:
        parts = tuple(part for part in parts if part is not ...)
        wide_parts = wide_parts[:1] * len(parts)
    if len(parts) != len(wide_parts) or ... in parts:
        return False
    return all(
        _all_within(_options(a), _options(b)) for a, b in zip(parts, wide_parts, strict=True)
    )


def _all_within(narrow: list[Any], wide: list[Any]) -> bool:
    return all(any(_within(one, other) for other in wide) for one in narrow)


def _shown(hint: Any) -> str:
    return inspect.formatannotation(hint)


class ArgumentFit(NamedTuple):
    """How one argument fits: the options that take it, among all that its parameter has."""

    taking: list[Any]
    options: list[Any]

    def at_least_as_narrow(self, other: "ArgumentFit") -> bool:
        def closer(ours: list[Any], theirs: list[Any]) -> bool:
            return all(any(_within(one, each) for one in ours) for each in theirs)

        if not closer(self.taking, other.taking):
            return False
        if not closer(other.taking, self.taking):
            return True
        # The same type takes it in both: only a union that is plainly wider loses.
        wider = _all_within(other.options, self.options)
        return not wider or _all_within(self.options, other.options)


class Overload:
    def __init__(
        self,
        name: str,
        source: Callable[..., Any],
        function: Callable[..., Any],
        is_observed: bool,
        is_fallback: bool,
    ) -> None:
        self.name, self.function = name, function
        self.is_observed, self.is_fallback = is_observed, is_fallback
        self.origin = f"{getattr(source, '__module__', '')}.{getattr(source, '__qualname__', '?')}"
        try:
            self.signature = inspect.signature(source)
        except ValueError:  # some builtins tell nothing, and so take anything
            self.signature = inspect.signature(lambda *args, **kwargs: None)
        scope = getattr(inspect.unwrap(source), "__globals__", {})
        self.hints = {
            name: self._resolve(parameter.annotation, scope)
            for name, parameter in self.signature.parameters.items()
        }
        self.options = {name: _options(hint) for name, hint in self.hints.items()}
        # Then a choice does not follow from the types of the arguments alone.
        self.reads_values = any(
            typing.get_origin(option) is not None or getattr(option, "_is_protocol", False)
            for options in self.options.values()
            for option in options
        )

    def _resolve(self, annotation: Any, scope: dict[str, Any]) -> Any:
        holder = types.SimpleNamespace(__annotations__={"hint": annotation})
        try:
            return typing.get_type_hints(holder, scope)["hint"]
        except NameError as error:
            raise TypeError(f"Cannot resolve an annotation of {self.origin}: {error}") from error

    def is_version_of(self, other: "Overload") -> bool:
        return self.origin == other.origin and not self.origin.endswith(("<lambda>", ".?", "._"))

    def describe(self, base: str) -> str:
        signature = self.signature.replace(return_annotation=_EMPTY)
        return f"{base}{'.' if self.name else ''}{self.name}{signature}"

    def fit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Fit | str":
        """Return how the arguments fit, or why they do not."""
        try:
            # Binding places and keywords, not values, tells where each argument went.
            bound = self.signature.bind(*range(len(args)), **{key: key for key in kwargs})
        except TypeError as error:
            return str(error)
        slots, loose = {}, 0
        for name, held in bound.arguments.items():
            places = list(held) if isinstance(held, tuple | dict) else [held]
            loose += len(places) * isinstance(held, tuple | dict)
            for place in places:
                value = args[place] if isinstance(place, int) else kwargs[place]
                taking = [each for each in self.options[name] if _accepts(each, value)]
                if not taking:
                    return f"{name} must be {_shown(self.hints[name])}, not {type(value).__name__}"
                slots[place] = ArgumentFit(taking, self.options[name])
        return Fit(self, slots, (loose, len(self.hints) - len(bound.arguments)))


class Fit(NamedTuple):
    overload: Overload
    slots: dict[Any, ArgumentFit]
    slack: tuple[int, int]  # arguments that went to * and **, and parameters left unfilled

    def covers(self, other: "Fit") -> bool:
        return all(slot.at_least_as_narrow(other.slots[at]) for at, slot in self.slots.items())


def choose(
    overloads: list[Overload], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Overload], list[tuple[Overload, str]]]:
    """Return the best overloads, which should be one, and the others with why they do not fit."""
    results = [(each, each.fit(args, kwargs)) for each in overloads]
    reasons = [(each, result) for each, result in results if isinstance(result, str)]
    fits = [result for _, result in results if isinstance(result, Fit)]
    fits = [each for each in fits if not each.overload.is_fallback] or fits
    best = [
        each
        for each in fits
        if not any(other.covers(each) and not each.covers(other) for other in fits)
    ] or fits
    if best and all(each.covers(other) for each in best for other in best):
        least = min((each.slack[0], not each.overload.is_observed, each.slack[1]) for each in best)
        best = [e for e in best if (e.slack[0], not e.overload.is_observed, e.slack[1]) == least]
    return [each.overload for each in best], reasons
