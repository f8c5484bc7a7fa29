"""Collects the figures that benchmarks report, and prints them at the end of the run."""

import pytest

_lines = []


@pytest.fixture
def report():
    """`report(text)` adds a line to the summary."""
    return _lines.append


def pytest_terminal_summary(terminalreporter):
    if _lines:
        terminalreporter.section("figures")
        terminalreporter.write_line("\n".join(_lines))
