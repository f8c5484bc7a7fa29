"""Lets a process that rpcfast starts have its parent's `__main__`, and follow its code."""

import ast
import os
import sys
from pathlib import Path
from typing import Any

from rpcfast._serialize import definitions

_GUARDS = {"__name__ == '__main__'", "'__main__' == __name__"}
_importing = False


def describe_main() -> dict[str, Any]:
    """In the parent: what a child passes to `adopt_main`. It can be pickled."""
    return {"main": _how_to_import()}


def adopt_main(description: dict[str, Any]) -> None:
    """In a child, once, before it joins. Its `sys.path` must be its parent's already."""
    global _importing
    if description["main"]:
        from multiprocessing import spawn

        _importing = True
        try:
            spawn.prepare(description["main"])
        finally:
            _importing = False


def is_importing_main() -> bool:
    """Whether `adopt_main` is running the script, which must then start no processes."""
    return _importing


def _how_to_import() -> dict[str, Any]:
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    if not path or not os.path.isfile(path) or not definitions.manifest():
        return {}
    try:
        statements = ast.parse(Path(path).read_bytes()).body
    except (SyntaxError, ValueError):  # compiled, or edited since it started
        return {}
    if not _GUARDS & {ast.unparse(each.test) for each in statements if isinstance(each, ast.If)}:
        return {}
    if module := getattr(main.__spec__, "name", None):
        return {"sys_argv": sys.argv, "init_main_from_name": module}
    return {"sys_argv": sys.argv, "init_main_from_path": os.path.abspath(path)}
