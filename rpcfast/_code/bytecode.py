"""Reads from a function's code what it is, and which globals it uses."""

import dis
import hashlib
import marshal
import re
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")
_LOAD_GLOBAL, _IMPORT_NAME = dis.opmap["LOAD_GLOBAL"], dis.opmap["IMPORT_NAME"]
_WRITES_GLOBAL = {dis.opmap.get(name) for name in ("STORE_GLOBAL", "DELETE_GLOBAL")}
_LOADS_GLOBAL = {dis.opmap.get(name) for name in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")}
_SEE_ALL_GLOBALS = {"globals", "eval", "exec"}
_IN_A_QUERY = re.compile(r"@(\w+)")  # how pandas names a variable in a string
_START_THREADS = {
    "Thread",
    "Timer",
    "ThreadPool",
    "ThreadPoolExecutor",
    "Parallel",
    "run_in_executor",
}
STARTS_THREADS, LISTS_SUBCLASSES = "starts threads", "lists subclasses"


class NamesUsed(NamedTuple):
    """What some code names, with the code that is nested in it."""

    used: tuple[str, ...] | None  # loaded or assigned; None if it can reach any global
    assigned: tuple[str, ...]
    names: frozenset[str]  # attributes and imports too


def digest_of(facts: Any) -> int:
    # Version 2 writes no back-references, which depend on reference counts.
    return int.from_bytes(hashlib.blake2b(marshal.dumps(facts, 2), digest_size=7).digest())


def once_per_code(read: Callable[[CodeType], _T]) -> Callable[[CodeType], _T]:
    """By identity, since code from two files can be equal, and is slow to compare."""
    results: dict[int, tuple[_T, Any]] = {}

    def cached(code: CodeType) -> _T:
        key = id(code)
        if (found := results.get(key)) is None:
            found = results[key] = read(code), weakref.ref(code, lambda _: results.pop(key, None))
        return found[0]

    return cached


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def imports_of(code: CodeType, package: str = "") -> set[str]:
    """The names that its import statements may load as modules, with their packages."""
    found: set[str] = set()
    for each in nested(code):
        if _IMPORT_NAME not in each.co_code[::2]:
            continue
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opcode == _IMPORT_NAME:
                base = package.rsplit(".", level.argval - 1)[:1] if level.argval else []
                parts = [part for text in (*base, step.argval) for part in text.split(".") if part]
                found.update(".".join(parts[: n + 1]) for n in range(len(parts)))
                found.update(".".join([*parts, name]) for name in members.argval or ())
    return found


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return {"code": code_digest(value)}
    if isinstance(value, frozenset):  # its order differs between processes
        return sorted(digest_of(_constant(each)) for each in value)
    if isinstance(value, slice):
        return {"slice": repr(value)}
    return tuple(map(_constant, value)) if isinstance(value, tuple) else value


@once_per_code
def code_digest(code: CodeType) -> int:
    """Covers all but where the code stands in its file."""
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    body = code.co_code, code.co_exceptiontable, _constant(code.co_consts)
    return digest_of((signature, names, body))


@once_per_code
def globals_of(code: CodeType) -> NamesUsed:
    """This runs for a whole script when a worker joins, and `dis` is fifty times as slow."""
    used, assigned, names = set(), set(), set[str]()
    for each in nested(code):
        names.update(each.co_names)
        high = 0
        for opcode, low in zip(each.co_code[::2], each.co_code[1::2], strict=True):
            index, high = high | low, (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0
            if opcode in _WRITES_GLOBAL:
                assigned.add(each.co_names[index])
            elif opcode == _LOAD_GLOBAL or opcode in _LOADS_GLOBAL:
                used.add(each.co_names[index >> (opcode == _LOAD_GLOBAL)])
    texts = [text for each in nested(code) for text in each.co_consts if isinstance(text, str)]
    if names & {"query", "eval"}:
        used.update(name for text in texts for name in _IN_A_QUERY.findall(text))
    finds_main = "modules" in names and ("__name__" in used or "__main__" in texts)
    sees_all = finds_main or "__main__" in names or used & _SEE_ALL_GLOBALS
    listed = None if sees_all else tuple(sorted(used | assigned))
    return NamesUsed(listed, tuple(sorted(assigned)), frozenset(names))


def traits_of(code: CodeType) -> set[str]:
    """What it may do that takes more than the globals which it names."""
    names = globals_of(code).names
    found = {STARTS_THREADS: names & _START_THREADS, LISTS_SUBCLASSES: "__subclasses__" in names}
    return {trait for trait, is_there in found.items() if is_there}
