"""What a profile notes about work that is about to start: its inputs, and the modules around it.

All results are plain values, so they hold on to nothing and can travel in a reply.
"""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from rpcfast._core import decorated_code
from rpcfast._observe.lazy_wrappers import code_of


def describe_inputs(
    inputs: tuple[Any, ...], keyword_inputs: dict[str, Any] | None
) -> tuple[list[list[int]], list[str]]:
    """Return the shapes and dtypes. What is not an array has shape [] and its type's name."""
    shapes, dtypes = [], []
    for value in (*inputs, *(keyword_inputs or {}).values()):
        shape = getattr(value, "shape", None)
        if isinstance(shape, tuple) and all(isinstance(size, int) for size in shape):
            shapes.append([int(size) for size in shape])
            dtypes.append(str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch."))
        else:
            shapes.append([])
            dtypes.append(type(value).__name__)
    return shapes, dtypes


def module_path(function: object = None, instance: object = None) -> str | None:
    """Name the methods on the stack, and `function` if it is a method of `instance`.

    The stack is what makes the path right for private methods, branches and coroutines.
    """
    methods = list(_methods_on_stack())[::-1]
    code = None if function is None else code_of(function)
    if code is not None and _is_method_of(code, instance):
        methods.append((instance, code.co_name))
    steps = []
    for index, (owner, method) in enumerate(methods):
        attribute = _attribute_of(methods[index - 1][0], owner) if index else "TOP"
        steps.append(f"{attribute}({type(owner).__name__})::{method}")
    return ".".join(steps) or None


def _methods_on_stack() -> Iterator[tuple[object, str]]:
    base = getattr(sys.modules.get("torch.nn.modules.module"), "Module", ())
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        # Module's own methods are the plumbing between a call and `forward`.
        if (
            code.co_argcount
            and "." in code.co_qualname
            and frame.f_globals.get("__name__") != "torch.nn.modules.module"
        ):
            owner = frame.f_locals.get(code.co_varnames[0])
            is_module = issubclass(type(owner), base)
            if (is_module or code in decorated_code) and _is_method_of(code, owner):
                yield owner, code.co_name
        frame = frame.f_back


def _is_method_of(code: CodeType, instance: object) -> bool:
    home = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
    return any(cls.__name__ == home for cls in type(instance).__mro__)


def _attribute_of(parent: Any, child: object) -> str:
    if child is parent:
        return "SELF"
    return next((name for name, each in _members(parent) if each is child), "UNKNOWN_INSTANCE")


def _members(parent: Any) -> Iterator[tuple[str, object]]:
    if hasattr(type(parent), "named_modules"):
        yield from parent.named_children()
        yield from parent.named_modules()
    attributes = dict(getattr(parent, "__dict__", {}))
    for cls in type(parent).__mro__:
        attributes |= {name: getattr(parent, name, None) for name in vars(cls).get("__slots__", ())}
    yield from attributes.items()
    for name, value in attributes.items():
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", item) for key, item in items)
