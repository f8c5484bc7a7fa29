"""A call reads its own version of a name at each step of another call's installation."""

import sys
from types import SimpleNamespace

import pytest

from rpcfast._code import namespaces, overlap, references
from rpcfast._code.versions import Content, Version, new_id


@pytest.mark.parametrize("is_member", [False, True])
def test_a_read_between_any_two_lines_finds_the_calls_own_value(monkeypatch, is_member):
    cls, variables = type("Mirrored", (), {}), {}
    namespace = namespaces.Members(cls, new_id()) if is_member else namespaces.Globals(variables)
    versions = {value: Version(Content(new_id(), namespace.token, "x")) for value in "ab"}
    copy = SimpleNamespace(version=versions["a"], value="a")
    hold = SimpleNamespace(uses=[SimpleNamespace(copies={copy.version.key: copy})])
    other = SimpleNamespace(version=versions["b"], value="b")
    holds = [hold]
    monkeypatch.setattr(references, "holds", holds)
    monkeypatch.setattr(overlap, "current_hold", [lambda: hold])
    overlap.replace(namespace, versions["a"], "a", None)
    holds.append(SimpleNamespace(uses=[SimpleNamespace(copies={other.version.key: other})]))
    seen = set()

    def read(*_):
        seen.add(cls.x if is_member else variables["x"])
        return read

    earlier = sys.gettrace()
    sys.settrace(read)
    try:
        for value in "bab":
            overlap.replace(namespace, versions[value], value, None)
    finally:
        sys.settrace(earlier)
        holds.clear()
        overlap._settle()
    assert seen == {"a"}
