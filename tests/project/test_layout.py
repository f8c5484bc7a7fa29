"""Imports run one way, and the package stays light."""

import graphlib
import importlib.util
import re
import sys
from pathlib import Path

import pytest

import rpcfast

PACKAGE = Path(rpcfast.__file__).parent
ROWS = [
    "errors _config",
    "_runtime",
    "_observe _core",
    "futures observers ops",
    "_wire",
    "_transport",
    "_serialize",
    "_code",
    "_rpc",
    "_torch",
    "profiler _rref _share _cluster _autograd",
    "_worker functions",
    "_processes",
    "_executor _services _monitor",
    "autograd optim nn __init__",
    "monitor joblib otel",
    "cli compat __main__",
]
HEIGHT = {name: height for height, row in enumerate(ROWS) for name in row.split()}
SOURCES = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd")]


def module_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


MODULES = set(map(module_of, SOURCES))


# These name modules in a table: the lazy public names, and the paths in old pickles.
BY_TABLE = {"__init__", "_config.released_paths"}


def imports(text, package, by_table=False):
    """Wherever they stand: in a function, after a colon, or in a string for importlib."""
    text = re.sub(r'(?s)""".*?"""|#[^\n]*', "", text)
    start = r"(?m)(?:^|[:;]) *"
    found = []
    for dots, source, names in re.findall(
        rf"{start}from (\.*)([\w.]*) c?import (\([^)]*|.*)", text
    ):
        if dots:
            source = importlib.util.resolve_name(dots + source, package)
        found += [f"{source}.{name}" for name in re.findall(r"(?<!as )\b(?!as\b)\w+", names)]
    for names in re.findall(rf"{start}c?import (.*)", text):
        found += re.findall(r"(?<!as )\brpcfast\b[\w.]*", names)
    if not by_table and re.search(r"import_module|__import__|resolve_name|sys\.modules", text):
        text = re.sub(r"__module__ = .*|getLogger\(.*", "", text)
        quoted = re.findall(r"""["']rpcfast\.([\w.]+)["']""", text)
        found += [f"rpcfast.{name}" for name in quoted if name in MODULES]
        found += re.findall(r"""(?:import_module|__import__)\(\s*["'](rpcfast)["']""", text)
    for name in found:
        top, *parts = name.split(".")
        if top == "rpcfast":
            prefixes = (".".join(parts[:end]) for end in range(len(parts), 0, -1))
            yield next((prefix for prefix in prefixes if prefix in MODULES), "__init__")


@pytest.mark.parametrize(
    "text",
    [
        "def late():\n    from rpcfast import optim as o",
        "if late: import os, rpcfast.optim",
        "from ..optim import (\n    DistributedOptimizer,\n)",
        "from rpcfast.optim cimport thing",
        "importlib.import_module('rpcfast.optim')",
        'NAME = "rpcfast.optim"\n__import__(NAME)',
    ],
)
def test_no_kind_of_import_goes_unseen(text):
    assert list(imports(text, "rpcfast._rpc")) == ["optim"]


def test_imports_go_down_the_rows_and_have_no_cycle():
    graph = {module: set() for module in MODULES}
    for path in SOURCES:
        module = module_of(path)
        package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
        for imported in set(imports(path.read_text(), package, module in BY_TABLE)) - {module}:
            rows = [HEIGHT[name.partition(".")[0]] for name in (module, imported)]
            assert rows[0] >= rows[1], f"{module} imports {imported}"
            graph[module].add(imported)
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_transport_knows_zeromq():
    users = {p for p in SOURCES if re.search(r"^ *(import|from) zmq", p.read_text(), re.MULTILINE)}
    assert {path.relative_to(PACKAGE).parts[0] for path in users} == {"_transport"}


def test_compiled_code_imports_only_outside_the_runtime_lock():
    inner_import = re.compile(r"^(.*)\n +(?:from \S+ )?import ", re.MULTILINE)
    for path in PACKAGE.rglob("*.pyx"):
        assert all("drop_lock()" in line for line in inner_import.findall(path.read_text())), path


def test_each_extension_has_a_stub():
    assert all(path.with_suffix(".pyi").exists() for path in SOURCES if path.suffix == ".pyx")


def test_importing_loads_nothing_heavy_and_starts_no_thread(launch):
    program = """if True:
        import sys, threading, rpcfast, rpcfast.profiler
        heavy = {"torch", "numpy", "rich", "psutil", "asyncio", "concurrent.futures"}
        print(threading.active_count(), heavy & sys.modules.keys())
    """
    assert launch.command(sys.executable, "-c", program).finish() == "1 set()\n"


def test_a_local_cluster_starts_without_psutil(launch):
    program = """if True:
        import sys, rpcfast as rpc
        with rpc.LocalCluster(1):
            print(rpc.rpc_sync(1, eval, ("'psutil' in __import__('sys').modules",)))
    """
    assert launch.command(sys.executable, "-c", program).finish() == "False\n"
