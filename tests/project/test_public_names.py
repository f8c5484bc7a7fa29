"""Pins the public interface. Released names and signatures may be added to, and never changed.

After an addition, run this file as a program to rewrite public_names.txt.
"""

import enum
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import rpcfast

PINNED = Path(__file__).parents[1] / "public_names.txt"
MODULES = """cli compat errors functions futures monitor observers ops profiler""".split()  # noqa: SIM905
TORCH_MODULES = ["autograd", "nn", "optim"]


def signature(function):
    try:
        found = inspect.signature(function)
    except (TypeError, ValueError):  # a constant, or a class whose constructor is compiled
        return ""
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def describe(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module_name}.{name}"
        if not inspect.isclass(value):
            yield path + signature(value)
            continue
        if issubclass(value, BaseException):
            yield f"{path}: {', '.join(base.__name__ for base in value.__bases__)}"
            continue
        is_opaque = isinstance(value, enum.EnumType) or not inspect.isfunction(value.__init__)
        yield path + ("" if is_opaque else signature(value))
        own = [base for base in value.__mro__ if base.__module__.startswith("rpcfast")]
        for member in sorted({key for base in own for key in vars(base) if key[0] != "_"}):
            yield f"{path}.{member}{signature(getattr(value, member))}"


@pytest.mark.parametrize("name", ["", *MODULES, *TORCH_MODULES])
def test_names_and_signatures_are_as_pinned(name):
    if name in TORCH_MODULES:
        pytest.importorskip("torch")
    sections = {
        part.split()[0]: part.split("\n")[1:] for part in PINNED.read_text().strip().split("\n\n")
    }
    module = f"rpcfast.{name}".rstrip(".")
    assert list(describe(module)) == sections[module]


def test_every_other_module_is_private():
    found = {each.name for each in pkgutil.iter_modules(rpcfast.__path__) if each.name[0] != "_"}
    assert found == {*MODULES, *TORCH_MODULES}


if __name__ == "__main__":
    modules = ["rpcfast", *(f"rpcfast.{name}" for name in MODULES + TORCH_MODULES)]
    PINNED.write_text("\n\n".join("\n".join([name, *describe(name)]) for name in modules) + "\n")
