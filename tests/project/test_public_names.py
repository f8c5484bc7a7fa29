"""Pins the public interface. Released names and signatures may be added to, and never changed.

After an addition, run this file as a program to rewrite public_names.txt.
"""

import ast
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import rpcfast
from rpcfast._services.api import Service

PINNED = Path(__file__).parents[1] / "public_names.txt"
RELEASED = Path(__file__).with_name("first_release") / "public_names.txt"  # never to be rewritten
TORCH_MODULES = ["autograd", "nn", "optim"]
_FOUND = {each.name for each in pkgutil.iter_modules(rpcfast.__path__) if each.name[0] != "_"}
MODULES = sorted(_FOUND - {*TORCH_MODULES})


def sections(path):
    return {
        part.split()[0]: part.split("\n")[1:] for part in path.read_text().strip().split("\n\n")
    }


def signature(function):
    try:
        found = inspect.signature(function)
    except (TypeError, ValueError):  # a constant, or a class whose constructor is compiled
        return ""
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members_of(cls, path):
    own = [base for base in cls.__mro__ if base.__module__.startswith("rpcfast")]
    keys = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    for key in sorted(key for key in keys if key[0] != "_"):
        yield f"{path}.{key}{signature(getattr(cls, key, None))}"


def describe(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module_name}.{name}"
        if not inspect.isclass(value):
            yield path + signature(value)
            if value is rpcfast.start_service:
                yield from members_of(Service, f"{path}()")
            continue
        if issubclass(value, BaseException):
            yield f"{path}: {', '.join(base.__name__ for base in value.__bases__)}"
            continue
        is_opaque = isinstance(value, enum.EnumType) or not inspect.isfunction(value.__init__)
        yield path + ("" if is_opaque else signature(value))
        yield from members_of(value, path)


@pytest.mark.parametrize("name", ["", *MODULES, *TORCH_MODULES])
def test_names_and_signatures_are_as_pinned(name):
    if name in TORCH_MODULES:
        pytest.importorskip("torch")
    module = f"rpcfast.{name}".rstrip(".")
    assert list(describe(module)) == sections(PINNED)[module]


def parameters_of(text):
    scope = {}
    exec(ast.unparse(ast.parse(f"def function{text}: ...")), scope)
    return list(inspect.signature(scope["function"]).parameters.values())


def accepts_every_call(new, old):
    """Whether a function with the `new` parameters can replace one with the `old`."""
    by_name = {each.name: each for each in new}
    for index, each in enumerate(old):
        now = by_name.pop(each.name, None)
        if now is None or (now.kind, now.default) != (each.kind, each.default):
            return False
        if each.kind <= each.POSITIONAL_OR_KEYWORD and new.index(now) != index:
            return False
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return all(p.default is not p.empty or p.kind in variadic for p in by_name.values())


def test_a_changed_signature_counts_as_a_break():
    old = parameters_of("(a, b=1)")
    assert accepts_every_call(parameters_of("(a, b=1, *, c=2)"), old)
    for changed in "(a)", "(a, b=2)", "(a, c=0, b=1)", "(a, *, b=1)", "(a, b=1, *, c)":
        assert not accepts_every_call(parameters_of(changed), old)


@pytest.mark.parametrize("module", sections(RELEASED))
def test_the_first_releases_names_still_work(module):
    if module.rpartition(".")[2] in TORCH_MODULES:
        pytest.importorskip("torch")
    for line in sections(RELEASED)[module]:
        path, rest = re.fullmatch(r"([\w.]+)(.*)", line).groups()
        value = pkgutil.resolve_name(path)
        assert path[len(module) + 1 :].split(".")[0] in importlib.import_module(module).__all__
        if rest.startswith(":"):
            assert set(rest[2:].split(", ")) <= {base.__name__ for base in value.__mro__}, line
        elif rest:
            new = list(inspect.signature(value).parameters.values())
            assert accepts_every_call(new, parameters_of(rest)), line


def test_every_other_module_is_private():
    assert {"rpcfast", *(f"rpcfast.{name}" for name in _FOUND)} == sections(PINNED).keys()


if __name__ == "__main__":
    modules = ["rpcfast", *(f"rpcfast.{name}" for name in MODULES + TORCH_MODULES)]
    PINNED.write_text("\n\n".join("\n".join([name, *describe(name)]) for name in modules) + "\n")
