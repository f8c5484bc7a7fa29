"""Writes reference.md from the docstrings of the public names. It needs torch and the extras."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import textwrap
from pathlib import Path

import rpcfast
from rpcfast._services.api import Service

PAGE = Path(__file__).with_name("reference.md")
_PUBLIC = [each.name for each in pkgutil.iter_modules(rpcfast.__path__) if each.name[0] != "_"]
MODULES = ["rpcfast", *(f"rpcfast.{name}" for name in sorted(_PUBLIC))]
INTRODUCTION = f"""# Reference

Every public name, with its docstring. `make reference` writes this page.

{", ".join(f"[`{name}`](#{name.replace('.', '')})" for name in MODULES)}
"""


def text_of(value):
    """Only its own docstring: an inherited one describes another library."""
    return inspect.cleandoc(value.__doc__ or "")


def parameters_of(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # compiled without a signature
        return "(...)"
    bare = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
    return str(inspect.Signature(bare))


def entry(name, parameters, text):
    lines = textwrap.wrap(name + parameters, 96, subsequent_indent="    ", break_on_hyphens=False)
    return [f"### `{name}`", "\n".join(["```text", *lines, "```"]) if parameters else "", text]


def describe_class(name, cls):
    if issubclass(cls, BaseException):
        bases = " and ".join(f"`{base.__name__}`" for base in cls.__bases__)
        return entry(name, "", f"{text_of(cls)}\n\nIt derives from {bases}.")
    is_result = cls is Service or (dataclasses.is_dataclass(cls) and cls is not rpcfast.WorkerInfo)
    takes_arguments = inspect.isfunction(cls.__init__) and not (
        is_result or issubclass(cls, enum.Enum)
    )
    blocks = entry(name, parameters_of(cls) if takes_arguments else "", text_of(cls))
    own = [base for base in cls.__mro__ if base.__module__.startswith("rpcfast")]
    if cls is rpcfast.Cluster:
        return [*blocks, "It has the methods of `LocalCluster`."]
    keys = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    items, attributes = [], []
    for key in sorted(key for key in keys if key[0] != "_"):
        member = getattr(cls, key, None)
        if inspect.isroutine(member):
            label, text = key + parameters_of(member), text_of(member)
        elif isinstance(member, property) or inspect.isgetsetdescriptor(member):
            label, text = key, text_of(member)
        else:
            label, text = key, ""
        if text:
            items.append(f"- `{label}`: {textwrap.indent(text, '  ').lstrip()}")
        else:
            attributes.append(f"`{label.replace('(*args, **kwargs)', '()')}`")
    rest = f"{'Also' if items else 'It has'}: {', '.join(attributes)}." if attributes else ""
    return [*blocks, "\n".join(items), rest]


def is_exported(module, name):
    return getattr(rpcfast, name, None) is getattr(module, name)


def describe_module(module_name):
    """A name that is also another one's is described once, under the first."""
    module = importlib.import_module(module_name)
    blocks, seen = [f"## {module_name}", text_of(module)], {}
    names = sorted(module.__all__, key=str.lower)
    if module is not rpcfast and (above := [each for each in names if is_exported(module, each)]):
        blocks.append(f"Described under `rpcfast`: {', '.join(f'`{each}`' for each in above)}.")
        names = [each for each in names if each not in above]
    for name in names:
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        if not callable(value):
            blocks += entry(name, "", "A constant.")
        elif seen.setdefault(id(value), name) != name:
            blocks += entry(name, "", f"The same as `{seen[id(value)]}`.")
        elif inspect.isclass(value):
            blocks += describe_class(name, value)
        else:
            blocks += entry(name, parameters_of(value), text_of(value))
        if value is rpcfast.start_service:
            blocks += describe_class("handle", Service)
    return "\n\n".join(filter(None, blocks)) + "\n"


def page():
    return "\n".join([INTRODUCTION, *map(describe_module, MODULES)])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
