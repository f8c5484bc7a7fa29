"""Lets a local child import its parent's script, if that guards its start.

`multiprocessing` would run any script, read it again from a file that may have been edited, and
leave its functions with other globals than those of `__main__`. So this part is ours.
"""

import ast
import dis
import functools
import importlib
import itertools
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from rpcfast._code import bytecode

_MAIN_TESTS = {"__name__ == '__main__'", "'__main__' == __name__"}
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_DEFINITIONS = *_FUNCTIONS, ast.ClassDef, ast.Lambda


class Script(NamedTuple):
    source: str
    file: str
    module: str  # its name under `python -m`, or else "__main__"


_imported: Script | None = None  # in a child, whose own children import the same
_importing = False


def guarded_script() -> Script | None:
    """What a child should import. None for a notebook, and for a script with no guard."""
    return _imported or _read(sys.modules["__main__"])


def is_importing() -> bool:
    """Whether `import_script` is running the script, which must then start no processes."""
    return _importing


@functools.lru_cache(maxsize=1)  # a replacement must run the same code as the first child
def _read(main: ModuleType) -> Script | None:
    path, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if not path:
        return None
    try:
        if spec is not None and hasattr(spec.loader, "get_source"):  # which can read a zip file
            source = spec.loader.get_source(spec.name) or ""
        else:
            source = decode_source(Path(path).read_bytes()) if Path(path).is_file() else ""
        tree = ast.parse(source)
    except (OSError, ImportError, SyntaxError, ValueError):  # deleted, compiled or edited
        return None
    name = getattr(spec, "name", "__main__")
    if name.endswith(".__main__") and not any(isinstance(n, _DEFINITIONS) for n in ast.walk(tree)):
        return None  # it only launches a package's program, such as pytest
    return Script(source, os.path.abspath(path), name) if any(map(_is_guard, tree.body)) else None


def _is_guard(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If):
        return False
    test = statement.test
    terms = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    return not _MAIN_TESTS.isdisjoint(map(ast.unparse, terms))


def import_script(script: Script) -> None:
    """Under the name that multiprocessing uses, which scripts and libraries already expect."""
    global _imported, _importing
    module = ModuleType("__mp_main__")
    module.__file__ = script.file
    _imported, _importing = script, True
    try:
        if script.module != "__main__":
            module.__spec__ = ModuleSpec(script.module, None, origin=script.file)
            module.__package__ = module.__spec__.parent
            if module.__package__:
                importlib.import_module(module.__package__)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = module
        tree = ast.parse(script.source, script.file)
        exec(compile(tree, script.file, "exec", dont_inherit=True), vars(module))
    finally:
        _importing = False
    # Their values here are stale. A call that names one brings it, and any other gets a NameError.
    for name in _assigned_under_guard(tree):
        vars(module).pop(name, None)


def _assigned_under_guard(tree: ast.Module) -> set[str]:
    """The globals that the guarded code assigns, itself or in the functions that it calls."""
    guarded = [each for guard in filter(_is_guard, tree.body) for each in guard.body]  # type: ignore[attr-defined]
    found = _stored_by(guarded, "STORE_NAME")
    functions = {each.name: each for each in tree.body if isinstance(each, _FUNCTIONS)}
    for node in (node for each in guarded for node in ast.walk(each)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in functions:
            guarded.append(functions.pop(node.func.id))  # type: ignore[attr-defined]
    return found.union(*(_stored_by([each], "STORE_GLOBAL") for each in guarded))


def _stored_by(statements: list[ast.stmt], operation: str) -> set[str]:
    """An import does not count, nor does None, with which a script lets go of what it has used."""
    code = compile(ast.Module(statements, []), "<guard>", "exec", dont_inherit=True)
    found = set()
    for each in bytecode.nested(code) if operation == "STORE_GLOBAL" else [code]:
        steps = (step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG")
        for before, step in itertools.pairwise(steps):
            is_none = before.opname == "LOAD_CONST" and before.argval is None
            is_exempt = (is_none and not step.is_jump_target) or before.opname.startswith("IMPORT_")
            if step.opname == operation and not is_exempt:
                found.add(step.argval)
    return found
