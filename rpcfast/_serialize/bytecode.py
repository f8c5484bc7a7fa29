"""Reads from a function's code what it is, which globals it uses, and what it changes."""

import dis
import hashlib
import marshal
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")
_LOAD_GLOBAL, _LOAD_NAME = dis.opmap["LOAD_GLOBAL"], dis.opmap["LOAD_NAME"]
_WRITES_GLOBAL = dis.opmap["STORE_GLOBAL"], dis.opmap["DELETE_GLOBAL"]
_MUTATORS = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end"}
_MUTATORS |= {"pop", "popitem", "popleft", "remove", "setdefault", "update"}
_CHANGES_ITEM = "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"
_NAMED_LOADS = "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"


class Globals(NamedTuple):
    used: frozenset[str]
    assigned: frozenset[str]


class Writes(NamedTuple):
    assigned: frozenset[str]  # cells, and attributes of anything but `self`
    mutated: frozenset[str]  # variables and attributes whose containers are changed in place


def digest_of(facts: Any) -> int:
    # Version 2 writes no back-references, which depend on reference counts.
    return int.from_bytes(hashlib.blake2b(marshal.dumps(facts, 2), digest_size=7).digest())


def _once_per_code(read: Callable[[CodeType], _T]) -> Callable[[CodeType], _T]:
    results: weakref.WeakKeyDictionary[CodeType, _T] = weakref.WeakKeyDictionary()

    def cached(code: CodeType) -> _T:
        if (result := results.get(code)) is None:
            result = results[code] = read(code)
        return result

    return cached


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return {"code": code_digest(value)}
    if isinstance(value, frozenset):  # its order differs between processes
        return sorted(digest_of(_constant(each)) for each in value)
    if isinstance(value, slice):
        return {"slice": repr(value)}
    return tuple(map(_constant, value)) if isinstance(value, tuple) else value


@_once_per_code
def code_digest(code: CodeType) -> int:
    """Covers all but where the code stands in its file."""
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    body = code.co_code, code.co_exceptiontable, _constant(code.co_consts)
    return digest_of((signature, names, body))


@_once_per_code
def globals_of(code: CodeType) -> Globals:
    """This runs for a whole script when a worker joins, and `dis` is fifty times as slow."""
    used, assigned = set(), set()
    for each in _nested(code):
        high = 0
        for opcode, low in zip(each.co_code[::2], each.co_code[1::2], strict=True):
            index, high = high | low, (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0
            if opcode in _WRITES_GLOBAL:
                assigned.add(each.co_names[index])
            elif opcode in (_LOAD_GLOBAL, _LOAD_NAME):
                used.add(each.co_names[index >> (opcode == _LOAD_GLOBAL)])
    return Globals(frozenset(used | assigned), frozenset(assigned))


@_once_per_code
def writes_of(code: CodeType) -> Writes:
    """Only what is plain to see: a change through an alias or another function is missed."""
    assigned: set[str] = set()
    mutated: set[str] = set()
    for each in _nested(code):
        chains: dict[Any, list[str]] = {}  # the names in `a.b.c`, by where it starts in the source
        previous = None
        for instruction in dis.get_instructions(each):
            operation, name, at = instruction.opname, instruction.argval, instruction.positions
            chain = chains.setdefault(at and (at.lineno, at.col_offset), [])
            if operation == "STORE_DEREF" and name in code.co_freevars:
                assigned.add(name)
            elif operation == "STORE_ATTR":
                if previous != "self" and chain != ["self", name]:  # the second is `self.n += 1`
                    assigned.add(name)
            elif operation in _CHANGES_ITEM:
                mutated.update(chain[-1:])
            elif operation in ("LOAD_ATTR", "LOAD_METHOD") and name in _MUTATORS and previous:
                mutated.add(previous)
            if operation != "EXTENDED_ARG":
                previous = None
            if operation.startswith(_NAMED_LOADS) or operation == "STORE_FAST_LOAD_FAST":
                previous = name[-1] if isinstance(name, tuple) else name
                chain.append(previous)
    return Writes(frozenset(assigned), frozenset(mutated))
