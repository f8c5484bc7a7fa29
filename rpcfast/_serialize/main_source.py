"""What the source of `__main__` says, where it has one. It is read once, since it may be edited."""

import ast
import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple

_MAIN_TESTS = {"__name__ == '__main__'", "'__main__' == __name__"}
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_adopted: str | None = None


class ClassStatement(NamedTuple):
    declarations: list[str]  # all but its methods
    literals: dict[str, Any]  # the attributes that it sets to literals


def adopt(source: str) -> None:
    global _adopted
    _adopted = source


def text() -> str | None:
    return _adopted or _read(sys.modules["__main__"])


@functools.lru_cache(maxsize=1)
def _read(main: Any) -> str | None:
    path, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    try:
        if spec is not None and hasattr(spec.loader, "get_source"):  # which can read a zip file
            return spec.loader.get_source(spec.name)
        return decode_source(Path(path).read_bytes()) if path and Path(path).is_file() else None
    except (OSError, ImportError, SyntaxError, ValueError):  # deleted, or compiled
        return None


@functools.lru_cache(maxsize=1)
def _parse(source: str | None) -> list[ast.stmt]:
    try:
        return ast.parse(source or "").body
    except (SyntaxError, ValueError):  # edited since it started
        return []


def is_safe_to_import() -> bool:
    """Whether it has an `if __name__ == "__main__":`."""
    for statement in _parse(text()):
        if isinstance(statement, ast.If):
            test = statement.test
            is_and = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
            terms = test.values if isinstance(test, ast.BoolOp) and is_and else [test]
            if _MAIN_TESTS & set(map(ast.unparse, terms)):
                return True
    return False


def class_statement(path: str) -> ClassStatement | None:
    """The statement that made a class, unless its name is bound in more places than that."""
    return _class_statements(text()).get(path)


@functools.lru_cache(maxsize=1)
def _class_statements(source: str | None) -> dict[str, ClassStatement]:
    body = _parse(source)
    nodes = [node for statement in body for node in ast.walk(statement)]
    rebound = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return dict(_unique_classes(body, "", rebound))


def _in_scope(nodes: Any) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, (ast.ClassDef, *_FUNCTIONS)):
            yield from _in_scope(ast.iter_child_nodes(node))


def _unique_classes(
    body: list[ast.stmt], prefix: str, rebound: set[str]
) -> Iterator[tuple[str, ClassStatement]]:
    nodes = list(_in_scope(body))
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    bindings = Counter([*rebound, *(node.name for node in classes)])
    bindings.update(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    for node in classes:
        if bindings[node.name] == 1:
            rest = [each for each in node.body if not isinstance(each, _FUNCTIONS)]
            declarations = list(map(ast.dump, [*node.decorator_list, *node.keywords, *rest]))
            yield prefix + node.name, ClassStatement(declarations, _literals(rest))
            yield from _unique_classes(node.body, f"{prefix}{node.name}.", set())


def _literals(statements: list[Any]) -> dict[str, Any]:
    found = {}
    for each in statements:
        if isinstance(each, ast.Assign | ast.AnnAssign) and each.value is not None:
            for target in each.targets if isinstance(each, ast.Assign) else [each.target]:
                if isinstance(target, ast.Name):
                    with contextlib.suppress(ValueError, TypeError):  # it is computed
                        found[target.id] = ast.literal_eval(each.value)
    return found
