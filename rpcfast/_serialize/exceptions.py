"""Carries an exception to another worker with its class, fields, causes and traceback."""

import contextlib
import re
import socket
import traceback
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

import cloudpickle

from rpcfast._serialize.tuning import LONGEST_TRACEBACK
from rpcfast.errors import RemoteError

Report = tuple[str, str]  # the error in one line, and its traceback
# An error, its causes and the members of its groups are numbered from 0. Each link has the error's
# bytes, its text, and the numbers of its cause, its context and its members.
Link = tuple[bytes | None, str | None, int | None, int | None, list[int]]
_FIELDS = (
    *("errno", "strerror", "filename", "filename2", "msg", "lineno", "offset", "text"),
    *("end_lineno", "end_offset", "encoding", "start", "end", "reason"),
)
_host = ""
_OWN_FRAMES = re.compile(r"(^|/)rpcfast/_(rpc|rref|runtime)/\w+\.pyx?$")


class RemoteTraceback(Exception):
    """The `__cause__` of an error from another worker. Printing the error prints this too."""


def name_host_in_import_errors(is_named: bool) -> None:
    """For a worker whose packages may differ from its caller's."""
    global _host
    _host = f" on host {socket.gethostname()!r}" if is_named else ""


def report(error: BaseException) -> Report:
    if type(error) is ModuleNotFoundError and _host and " on host " not in str(error):
        error.args = (f"{error}{_host}",)
        error.msg = error.args[0]
    frames = error.__traceback__
    while frames and _OWN_FRAMES.search(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    try:
        formatted = traceback.TracebackException(type(error), error, frames)
        summary = "".join(formatted.format_exception_only()).strip()
        text = "".join(formatted.format())
    except Exception as problem:  # its own __getattr__, say
        summary = f"{type(error).__qualname__}, which raised {problem!r} when it was printed"
        text = "".join(traceback.format_tb(frames)) + summary
    if len(text) > LONGEST_TRACEBACK:
        half = LONGEST_TRACEBACK // 2
        text = f"{text[:half]}\n[...]\n{text[-half:]}"
    return summary[:LONGEST_TRACEBACK], text


def noted(error: BaseException, note: str) -> BaseException:
    """`add_note`, without the attribute hooks of the error's class."""
    vars(error).setdefault("__notes__", []).append(note)
    return error


def can_travel(error: BaseException) -> bool:
    """SystemExit and its like would end the caller without a word."""
    return isinstance(error, Exception)


def pack_causes(error: BaseException, dumps: Callable[[Any], bytes | None]) -> list[Link]:
    """Each cause is serialized by itself, so that one which cannot travel costs nothing else."""
    errors, numbers = [(error, False)], {id(error): 0}

    def number(linked: BaseException | None, is_member: bool = False) -> int | None:
        if isinstance(linked, RemoteTraceback):  # the report has its text
            return number(linked.__cause__)
        if linked is not None and (is_member or id(linked) not in numbers):
            numbers[id(linked)] = len(errors)
            errors.append((linked, not is_member))  # a member travels inside its group
        return numbers.get(id(linked))

    links: list[Any] = []
    for each, travels_alone in errors:
        data = summary = None
        if travels_alone:
            summary = _summary(each)
            try:
                data = dumps(each)
            except Exception as problem:
                summary += f" (It could not be sent: {problem!r})"
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        inside = [number(member, True) for member in members]
        links.append((data, summary, number(each.__cause__), number(each.__context__), inside))
    return links if len(links) > 1 else []


def _summary(error: BaseException) -> str:
    try:
        return f"{type(error).__qualname__}: {error}"[:LONGEST_TRACEBACK]
    except Exception:
        return f"{type(error).__qualname__}, which could not be printed"


def arrive(
    error: object,
    details: Report,
    worker: str,
    causes: list[Link] | None = None,
    loads: Callable[[bytes], Any] | None = None,
) -> BaseException:
    """Give an error its remote traceback, and below that the `causes` that were packed for it.

    Anything but an exception stands for one that could not travel.
    """
    summary, text = details
    if not isinstance(error, BaseException):
        error = RemoteError(f"{summary} (raised on {worker!r})")
    remote = RemoteTraceback(f"on worker {worker!r}:\n{text.rstrip()}")
    if causes and loads is not None:
        _link(error, causes, loads)
        remote.__cause__ = error.__cause__
    BaseException.__setattr__(error, "__cause__", remote)
    return error


def _link(error: BaseException, links: list[Link], loads: Callable[[bytes], Any]) -> None:
    errors: dict[int | None, BaseException] = {0: error}
    for number, (data, summary, _, _, members) in enumerate(links):
        if summary is not None:
            try:
                loaded = None if data is None else loads(data)
            except Exception as problem:
                loaded, summary = None, f"{summary} (It could not be loaded: {problem!r})"
            errors[number] = loaded if isinstance(loaded, BaseException) else RemoteError(summary)
        if isinstance(group := errors.get(number), BaseExceptionGroup):
            errors.update(zip(members, group.exceptions, strict=False))
    for number, (_, _, cause, context, _) in enumerate(links):
        for name, linked in ("__cause__", cause), ("__context__", context):
            if number in errors and linked in errors:
                BaseException.__setattr__(errors[number], name, errors[linked])


def _native_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def _native_field(error: BaseException, name: str) -> Any:
    member = getattr(type(error), name, None)
    return getattr(error, name, None) if isinstance(member, MemberDescriptorType) else None


def reduce_error(error: BaseException) -> Any:
    """Pickle would call the class with `args`, which need not be what its `__init__` takes."""
    cls = type(error)
    for owner in cls.__mro__:
        if owner.__module__ != "builtins" and {"__reduce__", "__reduce_ex__"} & vars(owner).keys():
            return _reduce_its_own_way(error)
    base: Any = OSError if isinstance(error, OSError) else _native_base(cls)
    _, arguments, *rest = base.__reduce__(error)
    state = _with_slots(error, dict(rest[0] or {}) if rest else {})
    if isinstance(error, BaseExceptionGroup):  # a subclass's `args` are those of its own `__new__`
        arguments = error.message, error.exceptions
    elif isinstance(error, OSError | SyntaxError | UnicodeError):  # these may have been set later
        state |= {n: value for n in _FIELDS if (value := _native_field(error, n)) is not None}
    if isinstance(error, AttributeError | NameError):
        state.pop("obj", None)
        state["name"] = error.name
    return _new_error, (cls, base, arguments), state, None, None, _set_fields


def _with_slots(error: BaseException, state: dict[str, Any]) -> dict[str, Any]:
    for owner in type(error).__mro__:
        if "__slots__" in vars(owner):
            for name, member in vars(owner).items():
                if isinstance(member, MemberDescriptorType) and hasattr(error, name):
                    state[name] = getattr(error, name)
    state["args"] = error.args
    return state


def _reduce_its_own_way(error: BaseException) -> Any:
    """A class's own reduction seldom has the notes, or the attributes that were set later.

    They follow it, except those that cannot be pickled, which it may have left out for that reason.
    """
    reduction: Any = error.__reduce_ex__(5)
    if isinstance(reduction, str):
        return reduction
    fields = {}
    for name, value in _with_slots(error, dict(vars(error))).items():
        with contextlib.suppress(Exception):
            cloudpickle.dumps(value, 5, buffer_callback=lambda _: False)
            fields[name] = value
    return _same, (Reduction(reduction),), fields, None, None, _set_fields


class Reduction:
    """Loads as whatever a reduction makes."""

    def __init__(self, reduction: Any) -> None:
        self.reduction = reduction

    def __reduce__(self) -> Any:
        make, arguments, *rest = self.reduction
        return partial(make), arguments, *rest  # pickle would hold `__newobj__` to this class


def _same(error: object) -> object:
    return error


def _new_error(cls: type, base: Any, arguments: tuple[Any, ...]) -> BaseException:
    maker: Any = cls
    while not isinstance(vars(maker).get("__new__"), BuiltinFunctionType):  # skip Python's
        maker = maker.__base__
    error = maker.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    return error


def _set_fields(error: object, state: dict[str, Any]) -> None:
    if isinstance(error, BaseException):  # a class's own reduction can make anything
        for name, value in state.items():
            BaseException.__setattr__(error, name, value)
