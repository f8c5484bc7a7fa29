"""Keeps the identity of a bare `object()`, which is all that one has."""

import dataclasses
import sys
from typing import Any

from rpcfast._code import names
from rpcfast._code.namespaces import lock
from rpcfast._code.snapshots import name_in
from rpcfast._code.versions import new_id

_tokens: dict[int, int] = {}  # by id
_objects: dict[int, object] = {}  # by token


def reduce(sentinel: object, may_be_imported: bool) -> Any:
    """Looking through all modules is too slow for an argument, and is done for globals only."""
    with lock:
        if id(sentinel) not in _tokens:
            for name, module in list(sys.modules.items()) if may_be_imported else ():
                found = name_in(names.fields_of(module), sentinel)
                if found is not None and names.is_importable(name):
                    return names.load, (name, found)
            _add(new_id(), sentinel)
        return _load, (_tokens[id(sentinel)],)


def _add(token: int, sentinel: object) -> None:
    _tokens[id(sentinel)], _objects[token] = token, sentinel


def _load(token: int) -> object:
    with lock:
        if token not in _objects:
            _add(token, object())
        return _objects[token]


def sweep() -> None:
    """They take no weak references."""
    for token in list(_objects):
        if sys.getrefcount(_objects[token]) <= 2:  # the table's, and the argument
            del _tokens[id(_objects.pop(token))]


def is_in_use() -> bool:
    return bool(_objects)


def _reduce_marker(marker: Any) -> Any:
    return names.load, ("dataclasses", name_in(vars(dataclasses), marker))


MARKERS = dataclasses.MISSING, dataclasses.KW_ONLY, vars(dataclasses)["_HAS_DEFAULT_FACTORY"]
REDUCERS = {
    type(each): _reduce_marker for each in MARKERS if type(each).__module__ == "dataclasses"
}
