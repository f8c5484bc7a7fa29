"""Carries an exception to another worker with its class, fields and traceback."""

import re
import traceback
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from rpcfast._serialize.tuning import LONGEST_TRACEBACK
from rpcfast.errors import RemoteError

Report = tuple[str, str]  # the error in one line, and its traceback
_OWN_FRAMES = re.compile(r"(^|/)rpcfast/_(rpc|rref|runtime)/\w+\.pyx?$")


class RemoteTraceback(Exception):
    """The `__cause__` of an error from another worker. Printing the error prints this too."""


def report(error: BaseException) -> Report:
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


def arrive(error: object, details: Report, worker: str) -> BaseException:
    """Give an error its remote traceback. Anything else stands for one that could not travel."""
    summary, text = details
    if not isinstance(error, BaseException):
        error = RemoteError(f"{summary} (raised on {worker!r})")
    cause = RemoteTraceback(f"on worker {worker!r}:\n{text.rstrip()}")
    BaseException.__setattr__(error, "__cause__", cause)
    return error


def _native_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def reduce_error(error: BaseException) -> Any:
    """Pickle would call the class with `args`, which need not be what its `__init__` takes."""
    cls = type(error)
    for owner in cls.__mro__:
        if owner.__module__ != "builtins" and {"__reduce__", "__reduce_ex__"} & vars(owner).keys():
            return NotImplemented
    base: Any = OSError if isinstance(error, OSError) else _native_base(cls)
    _, arguments, *rest = base.__reduce__(error)
    state = dict(rest[0] or {}) if rest else {}
    if isinstance(error, AttributeError | NameError):
        state.pop("obj", None)
        state["name"] = error.name
    for owner in cls.__mro__:
        if "__slots__" in vars(owner):
            for name, member in vars(owner).items():
                if isinstance(member, MemberDescriptorType) and hasattr(error, name):
                    state[name] = getattr(error, name)
    state["args"] = error.args
    return _new_error, (cls, base, arguments), state, None, None, _set_fields


def _new_error(cls: type, base: Any, arguments: tuple[Any, ...]) -> BaseException:
    maker: Any = cls
    while not isinstance(vars(maker).get("__new__"), BuiltinFunctionType):  # skip Python's
        maker = maker.__base__
    error = maker.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    return error


def _set_fields(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        BaseException.__setattr__(error, name, value)
