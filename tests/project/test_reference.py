"""docs/reference.md says what the docstrings say. `make reference` rewrites it."""

import importlib
import runpy

import pytest
from support import TESTS

pytest.importorskip("torch")
GENERATOR = runpy.run_path(TESTS.parent / "docs" / "make_reference.py")


def test_the_page_is_current():
    assert GENERATOR["PAGE"].read_text("utf-8") == GENERATOR["page"](), "run: make reference"


def test_every_public_function_and_class_has_a_docstring():
    modules = map(importlib.import_module, GENERATOR["MODULES"])
    values = [getattr(module, name) for module in modules for name in module.__all__]
    assert [value for value in values if callable(value) and not value.__doc__] == []
