"""Pickles functions by value, with their source lines, and what decorators make of them.

Their globals are not part of the pickle: whoever reduces a function says what stands for those.
"""

import builtins
import contextlib
import functools
import importlib
import linecache
import marshal
import os
import pickle
import sys
import threading
import typing
import weakref
from collections import Counter
from collections.abc import Callable
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from rpcfast._code import bytecode, names
from rpcfast._code.snapshots import Snapshot
from rpcfast._code.tuning import CACHED_CODE
from rpcfast.errors import RpcError

_PYTHON = MAGIC_NUMBER + "{}.{}".format(*sys.version_info).encode().ljust(8)
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
CACHED = type(functools.cache(len))
_bare: dict[str, dict[str, Any]] = {}
_code_in_file: Counter[str] = Counter()  # how much received code shows lines of each file
_lines_lock = threading.RLock()  # for that and for `linecache`; a finalizer takes it too
os.register_at_fork(after_in_child=_lines_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Reduced:
    """Pickles as a reduction that was worked out earlier."""

    __slots__ = ("reduction",)

    def __init__(self, reduction: Any) -> None:
        self.reduction = reduction

    def __reduce__(self) -> Any:
        return self.reduction


@bytecode.once_per_code
def _dump_code(code: CodeType) -> bytes:
    first = code.co_firstlineno
    ends = (end for each in bytecode.nested(code) for _, end, _, _ in each.co_positions())
    lines = linecache.getlines(code.co_filename)[first - 1 : max(filter(None, ends), default=first)]
    return _PYTHON + marshal.dumps((code, list(map(str, lines))))


@functools.lru_cache(maxsize=CACHED_CODE)
def load_code(data: bytes) -> CodeType:
    if not data.startswith(_PYTHON):
        theirs, ours = (each[4:12].decode().strip() for each in (data, _PYTHON))
        raise RpcError(
            f"Code from Python {theirs} cannot run on this worker's Python {ours}. Use one "
            "version, or move the function to a module."
        )
    code, lines = marshal.loads(data[len(_PYTHON) :])
    if lines:
        with _lines_lock:
            _show_lines(code, lines)
    return typing.cast(CodeType, code)


def _show_lines(code: CodeType, lines: list[str]) -> None:
    """Let tracebacks and `inspect` find them, for as long as the code lives."""
    file, start = code.co_filename, code.co_firstlineno - 1
    known = list(linecache.getlines(file))
    if known[start : start + len(lines)] != lines:
        known += ["\n"] * (start - len(known))
        known[start : start + len(lines)] = lines
        linecache.cache[file] = 0, None, known, file  # with no time, it is never found outdated
    elif file not in _code_in_file:
        return
    _code_in_file[file] += 1
    weakref.finalize(code, _hide_lines, file).atexit = False


def _hide_lines(file: str) -> None:
    with _lines_lock:
        _code_in_file[file] -= 1
        if _code_in_file[file] <= 0:
            del _code_in_file[file]
            linecache.cache.pop(file, None)


def reduce_code(code: CodeType) -> Any:
    return load_code, (_dump_code(code),)


def module_globals(function: FunctionType) -> tuple[str, Any] | None:
    """If its globals are those of a module that goes by name: that name, and a stand-in."""
    variables = function.__globals__
    module = dict.get(variables, "__name__", "")
    if _bare.get(module) is not variables:
        if not names.is_importable(module) or names.fields_of(sys.modules[module]) is not variables:
            return None
        used, assigned, _ = bytecode.globals_of(function.__code__)
        if used is None or assigned or any(name in variables for name in used):
            return module, Reduced((_module_globals, (module,)))
    return "", Reduced((_bare_globals, (module, variables.get("__package__"))))


def _module_globals(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _bare_globals(module: str, package: str | None) -> dict[str, Any]:
    """For code that needs nothing of its module, which then need not be imported."""
    fields = {"__name__": module, "__package__": package, "__builtins__": vars(builtins)}
    return _bare.setdefault(module, fields)


def is_dispatcher(function: FunctionType) -> bool:
    """For `singledispatch`, whose closure has a cache of weak references."""
    return function.__code__ is _DISPATCHER


def reduce_function(
    function: FunctionType,
    variables: Any,
    snapshot: Snapshot | None,
    stand_in: Callable[[FunctionType, Any], Any] | None = None,
) -> Any:
    """`variables` must load as the function's globals, and `stand_in` as the default it gets."""
    if is_dispatcher(function):
        return _reduce_dispatcher(functools.singledispatch, function)
    if function.__code__.co_name == "__annotate__":
        # Wrappers copy it from a method, and its closure holds the whole namespace of the class.
        return functools.partial, (_given_annotations, _evaluate(function))
    defaults, keywords = function.__defaults__, function.__kwdefaults__
    if stand_in is not None:
        defaults = defaults and tuple(stand_in(function, each) for each in defaults)
        linked = {name: stand_in(function, each) for name, each in (keywords or {}).items()}
        if keywords and any(linked[name] is not each for name, each in keywords.items()):
            keywords = linked
    state = (
        # As bytes, since a pickle differs with which of its equal strings are one object.
        marshal.dumps((function.__name__, function.__qualname__, function.__module__), 2),
        function.__doc__,
        defaults,
        keywords,
        _annotations(function),
        function.__dict__,
        _submodules(function, snapshot),
    )
    arguments = _dump_code(function.__code__), variables, function.__closure__
    return _new_function, arguments, state, None, None, _fill_function


def _annotations(function: FunctionType) -> dict[str, Any]:
    try:
        return function.__annotations__
    except NameError:
        return _evaluate(function.__annotate__)  # type: ignore[attr-defined]


def _evaluate(annotate: FunctionType) -> Any:
    """From Python 3.14 on annotations wait for their first use, and may name what is not there."""
    library = importlib.import_module("annotationlib")
    try:
        return library.call_annotate_function(annotate, library.Format.VALUE)
    except NameError:
        return library.call_annotate_function(annotate, library.Format.STRING)


def _given_annotations(annotations: dict[str, Any], _format: int) -> dict[str, Any]:
    return dict(annotations)


def _submodules(function: FunctionType, snapshot: Snapshot | None) -> tuple[str, ...]:
    """After `import a.b` the code names only `a`, and importing that need not load `a.b`."""
    used, _, mentioned = bytecode.globals_of(function.__code__)
    values = [dict.get(function.__globals__, name) for name in used or ()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            values.append(cell.cell_contents)
    modules = [value for value in values if issubclass(type(value), ModuleType)]
    found = []
    for fields in map(names.fields_of, modules):
        if "__path__" in fields:
            if snapshot is not None:
                snapshot.size(fields)
            for name in sorted(mentioned):
                full = f"{fields.get('__name__')}.{name}"
                if name in fields and sys.modules.get(full) is fields[name] and full not in found:
                    found.append(full)
                    modules.append(fields[name])
    return tuple(filter(names.is_importable, found))


def _new_function(code: bytes, variables: dict[str, Any], closure: Any) -> FunctionType:
    return FunctionType(load_code(code), variables, None, None, closure)


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    labels, function.__doc__, function.__defaults__, *rest = state
    function.__kwdefaults__, function.__annotations__, function.__dict__, submodules = rest
    function.__name__, function.__qualname__, function.__module__ = marshal.loads(labels)
    for name in submodules:
        with contextlib.suppress(ImportError):  # the global that holds its package reports that
            importlib.import_module(name)


def reduce_cell(cell: CellType) -> Any:
    """Filled after it is made, since it may hold a function whose closure it is part of."""
    try:
        return _new_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _new_cell, ()


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state


def reduce_wrapper(wrapper: Any) -> Any:
    """For an object that stands in for a function, and that no name leads to on the receiver."""
    if hasattr(type(wrapper), "_reduce_by_value"):
        return wrapper._reduce_by_value()
    if type(wrapper) is CACHED:
        attributes = {k: v for k, v in vars(wrapper).items() if k != "cache_parameters"}
        return _cached, (wrapper.__wrapped__, wrapper.cache_parameters()), attributes
    reduction = wrapper.__reduce_ex__(5)
    if isinstance(reduction, str) and not names.is_importable(getattr(wrapper, "__module__", "")):
        raise pickle.PicklingError(f"a {type(wrapper).__name__} can be pickled only by its name")
    return reduction


def is_transparent(value: Any) -> bool:
    """Whether its `__dict__` and its pickle's other objects are all that can change in it."""
    kind = type(value)
    is_ours = hasattr(kind, "_reduce_by_value")
    return kind in (CACHED, functools.partial, functools.cached_property) or is_ours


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


def _reduce_new_type(alias: Any) -> Any:
    if names.is_importable(alias.__module__):
        return alias.__reduce__()
    return typing.NewType, (alias.__qualname__, alias.__supertype__), vars(alias)


REDUCERS: dict[Any, Callable[[Any], Any]] = {
    CellType: reduce_cell,
    CodeType: reduce_code,
    functools.cached_property: _reduce_cached_property,
    functools.singledispatchmethod: lambda method: _reduce_dispatcher(
        type(method), method.dispatcher
    ),
    typing.NewType: _reduce_new_type,
}
