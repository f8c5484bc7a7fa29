"""Lets a process that rpcfast starts have its parent's `__main__`, and follow its code."""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rpcfast._serialize import code_updates, definitions, main_source

_importing = False


def describe_main() -> dict[str, Any]:
    """In the parent: what a child passes to `adopt_main`. It can be pickled."""
    return {"update": code_updates.lead(), "script": _script()}


def adopt_main(description: dict[str, Any]) -> None:
    """In a child, once, before it joins. Its `sys.path` must be its parent's already."""
    global _importing
    code_updates.follow(description["update"])
    if description["script"]:
        _importing = True
        try:
            _run(*description["script"])
        finally:
            _importing = False


def is_importing_main() -> bool:
    """Whether `adopt_main` is running the script, which must then start no processes."""
    return _importing


def _script() -> tuple[Any, ...] | None:
    if not definitions.has_definitions() or not main_source.is_safe_to_import():
        return None
    main = sys.modules["__main__"]
    name = getattr(main.__spec__, "name", "__main__")
    return main_source.text(), os.path.abspath(main.__file__ or ""), name, sys.argv


def _run(source: str, file: str, name: str, arguments: list[str]) -> None:
    """Under the name that multiprocessing uses, which scripts and libraries already expect."""
    module = ModuleType("__mp_main__")
    module.__file__, sys.argv = file, arguments
    if name != "__main__":  # python -m
        module.__spec__ = ModuleSpec(name, None, origin=file)
        module.__package__ = module.__spec__.parent
        if module.__package__:
            importlib.import_module(module.__package__)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    main_source.adopt(source)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
