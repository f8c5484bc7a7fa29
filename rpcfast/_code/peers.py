"""torch's exception: peers that each call `init_rpc` run their own copies of what both define.

A definition's *digest* covers its code, and that of the definitions of `__main__` which it names.
Global data is no part of it. Peers list their digests when they join. For one that is not listed,
the sender adds an Offer to its mirrored copy, and a receiver that has the same says so.

Any thread may call in. A race only repeats work.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import linecache
import os
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from rpcfast._code import bytecode, classes, names, sources
from rpcfast._code.snapshots import Snapshot
from rpcfast._code.tuning import COMPARED_OBJECTS
from rpcfast._code.versions import Offer
from rpcfast.errors import RpcError

IS_PEER = 0  # in a manifest, even one of a script that defines nothing
_PLAIN = type(None), bool, int, float, complex, str, bytes
_is_enabled = False
_shapes: dict[tuple[str, bool], "_Shape"] = {}
_definitions: dict[tuple[str, bool], "Definition"] = {}
matches: dict[int, "Match"] = {}  # by digest: what this process has told others that it has


def enable(is_peer: bool) -> None:
    global _is_enabled
    _is_enabled = is_peer
    for table in _shapes, _definitions, matches:
        table.clear()


def is_enabled() -> bool:
    return _is_enabled


os.register_at_fork(after_in_child=lambda: enable(False))


class _Shape:
    """One definition without those that it names. State in a closure counts as it was first seen.

    `by_source` is for another version of Python, whose bytecode differs.
    """

    def __init__(self, target: Any, by_source: bool, earlier: "_Shape | None") -> None:
        self.target, self._by_source = target, by_source
        self.snapshot = Snapshot()
        self.global_names: set[str] = set()
        self._first_seen: dict[int, tuple[Any, Any]] = {}
        self._earlier = earlier._first_seen if earlier else {}
        self._open: set[int] = set()
        self._budget = COMPARED_OBJECTS
        self.digest = bytecode.digest_of(self._code(target))
        self._earlier = {}

    def _code(self, value: Any) -> Any:
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        try:
            if isinstance(value, type):
                return self._class(value)
            if type(value) is FunctionType:
                return self._function(value)
            inner = [getattr(value, name, None) for name in ("__func__", "fget", "fset", "fdel")]
            return type(value).__name__, [self._data(each) for each in inner], self._state(value)
        finally:
            self._open.discard(id(value))

    def _function(self, function: FunctionType) -> Any:
        self.snapshot.function(function)
        code, module = function.__code__, function.__globals__.get("__name__")
        if module not in names.MAIN_MODULES:  # a library's wrapper
            text: Any = module, code.co_qualname
        else:
            self.global_names.update(bytecode.globals_of(code).used or ())
            text = _source_of(code) if self._by_source else bytecode.code_digest(code)
        cells = [self._state(cell) for cell in function.__closure__ or ()]
        defaults = [self._state(each) for each in (function.__defaults__, function.__kwdefaults__)]
        return text, defaults, cells, self._state(function)

    def _class(self, cls: type) -> Any:
        bases = [self._data(base) for base in cls.__bases__]
        present = sorted(map(str, self.snapshot.keys(cls, classes.BOOKKEEPING)))
        members = {name: vars(cls).get(name) for name in present if classes.is_member(cls, name)}
        methods = [
            (name, self._code(self.snapshot.item(cls, name)))
            for name, member in members.items()
            if hasattr(type(member), "__get__") or isinstance(member, type)
        ]
        # The values of attributes may differ by worker, so the class statement is compared instead.
        statements = _class_statements(_script()).get(cls.__qualname__, [])
        if self._by_source:
            return [text for text, _ in statements] or _nothing_equal()
        if len(statements) == 1:
            return bases, methods, statements[0][1]
        data = {k: v for k, v in members.items() if k[:2] != "__" and k not in dict(methods)}
        return bases, methods, self._once(cls, data)

    def _state(self, owner: Any) -> Any:
        if type(owner).__name__ != "cell":
            return self._once(owner, names.fields_of(owner) if callable(owner) else owner)
        try:
            return self._once(owner, owner.cell_contents)
        except ValueError:  # it is empty
            return None

    def _once(self, owner: Any, value: Any) -> Any:
        key = id(owner)
        if key not in self._first_seen:
            facts = self._data(value)  # which also notes what the functions in it name
            self._first_seen[key] = self._earlier.get(key) or (owner, facts)
        return self._first_seen[key][1]

    def _data(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return repr(value)
        if path := names.main_path(value):
            self.global_names.add(path.partition(".")[0])
            return path
        if issubclass(kind, ModuleType) or names.is_definition(value):
            return names.import_path(value) or self._code(value)
        self._budget -= 1
        if self._budget < 0 or id(value) in self._open or len(self._open) > 50:
            return kind.__name__
        self._open.add(id(value))
        try:
            return kind.__name__, self._contents(value)
        finally:
            self._open.discard(id(value))

    def _contents(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(repr(self._data(each)) for each in list(value))
        if isinstance(value, dict):
            return [(self._data(key), self._data(each)) for key, each in list(value.items())]
        if isinstance(value, list | tuple):
            return [self._data(each) for each in list(value)]
        if hasattr(type(value), "tolist") or type(value).__hash__ not in (None, object.__hash__):
            text = repr(value)
            return None if " at 0x" in text else text
        return self._contents(dict(names.fields_of(value)))


def _nothing_equal() -> bytes:
    return os.urandom(8)


def _source_of(code: Any) -> Any:
    try:
        return inspect.getsource(code)
    except OSError:
        return _nothing_equal()


def _script() -> tuple[str, ...]:
    return _read_script(sys.modules["__main__"])


@functools.lru_cache(maxsize=1)
def _read_script(main: ModuleType) -> tuple[str, ...]:
    return tuple(linecache.getlines(getattr(main, "__file__", None) or "", vars(main)))


@functools.lru_cache(maxsize=1)
def _class_statements(lines: tuple[str, ...]) -> dict[str, list[tuple[str, str]]]:
    """By qualified name: the text of each statement, and a digest of all in it but its methods."""
    found: dict[str, list[tuple[str, str]]] = {}
    with contextlib.suppress(SyntaxError, ValueError):  # edited since it started
        for path, node in _classes_in(ast.parse("".join(lines)), ""):
            rest = [
                e for e in node.body if not isinstance(e, ast.FunctionDef | ast.AsyncFunctionDef)
            ]
            declared = repr(list(map(ast.dump, [*node.decorator_list, *node.keywords, *rest])))
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            text = "".join(lines[first - 1 : node.end_lineno])
            found.setdefault(path, []).append((text, hashlib.sha256(declared.encode()).hexdigest()))
    return found


def _classes_in(node: ast.AST, prefix: str) -> Iterator[tuple[str, ast.ClassDef]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield prefix + child.name, child
            yield from _classes_in(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _classes_in(child, "")  # under a `global` statement
        elif not isinstance(child, ast.expr):
            yield from _classes_in(child, prefix)


def _shape(path: str, target: Any, by_source: bool) -> _Shape:
    shape = _shapes.get((path, by_source))
    if shape is None or shape.target is not target or not shape.snapshot.holds():
        earlier = shape if shape and shape.target is target else None
        shape = _shapes[path, by_source] = _Shape(target, by_source, earlier)
    return shape


class Definition:
    """`offer` is right while the snapshot holds. `modules` are the user's that it names."""

    def __init__(self, target: Any, path: str, by_source: bool) -> None:
        self.target, self.snapshot, self.modules = target, Snapshot(), set()
        main, digests = vars(sys.modules["__main__"]), {}
        pending, seen = [(path, target)], {path}
        for name, value in pending:
            shape = _shape(name, value, by_source)
            self.snapshot.extend(shape.snapshot)
            digests[name] = shape.digest
            for used in shape.global_names - seen:
                seen.add(used)
                found = dict.get(main, used)
                if names.main_path(found) == used:
                    pending.append((used, self.snapshot.item(main, used)))
                elif found is None and used not in main:
                    self.snapshot.item(main, used)  # it may yet be defined
                elif isinstance(found, ModuleType) or names.is_definition(found):
                    module = (names.import_path(found) or ("",))[0]
                    self.modules.update([module] if sources.is_users(module) else [])
        self.offer = Offer(path, bytecode.digest_of((path, sorted(digests.items()))), by_source)


def _definition(target: Any, path: str, by_source: bool) -> Definition:
    known = _definitions.get((path, by_source))
    if known is None or known.target is not target or not known.snapshot.holds():
        known = _definitions[path, by_source] = Definition(target, path, by_source)
    return known


def offer_for(
    target: Any, snapshot: Snapshot, name: str | None = None, by_source: bool = False
) -> Offer | None:
    """For a definition of `__main__`, if this process is a peer. It must have this name, if any."""
    path = names.main_path(target) if _is_enabled else None
    if path is None or name not in (None, path):
        return None
    definition = _definition(target, path, by_source)
    names.watch(snapshot, "__main__", path)
    snapshot.extend(definition.snapshot)
    return definition.offer


def names_modules(offer: Offer) -> bool:
    known = _definitions.get((offer.path, offer.by_source))
    return known is None or bool(known.modules)


class Match:
    """What a digest means here, for as long as the snapshot holds."""

    def __init__(self, definition: Definition) -> None:
        self.target, self.modules = definition.target, tuple(definition.modules)
        self.snapshot = Snapshot()
        self.snapshot.extend(definition.snapshot)
        names.watch(self.snapshot, "__main__", definition.offer.path)


def own(offer: Offer) -> Match | None:
    """This process's definition for another's offer. One that it has redefined since will do."""
    known = matches.get(offer.digest)
    if not _is_enabled or (known is not None and known.snapshot.holds()):
        return known
    present = names.find(sys.modules["__main__"], offer.path)
    candidates = [present] if names.main_path(present) == offer.path else []
    for target in candidates + ([known.target] if known else []):
        definition = _definition(target, offer.path, offer.by_source)
        if definition.offer == offer:
            known = matches[offer.digest] = Match(definition)
            return known
    # A class stays, whatever has become of its helpers: its instances must keep their identity.
    return known if known and isinstance(known.target, type) else None


def no_match(offer: Offer) -> RpcError:
    if offer.by_source:
        return RpcError(
            f"The callee runs another version of Python, so it cannot take the code of {offer.path}"
            ", and it has none with the same source. Run one script on both, or use a module."
        )
    return RpcError(
        f"The callee has redefined what {offer.path} uses, so it would not run the caller's code. "
        "From now on the function is sent: call again."
    )


def manifest() -> list[int]:
    """The digests of what `__main__` defines now."""
    if not _is_enabled:
        return []
    found = [each for each in list(vars(sys.modules["__main__"]).values()) if names.main_path(each)]
    digests = [IS_PEER]
    for target in found:
        for name, member in list(vars(target).items()) if isinstance(target, type) else ():
            inner = member.__func__ if type(member) is staticmethod else member
            if names.main_path(inner) == f"{target.__qualname__}.{name}":
                found.append(inner)
        definition = _definition(target, target.__qualname__, False)
        matches[definition.offer.digest] = Match(definition)
        digests.append(definition.offer.digest)
    return digests
