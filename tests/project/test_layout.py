"""Imports run one way, and the package stays light."""

import graphlib
import re
import sys
from pathlib import Path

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
    "_rpc",
    "_torch",
    "profiler _rref _cluster _autograd",
    "_worker functions",
    "_pools _monitor",
    "autograd optim nn __init__",
    "monitor joblib otel",
    "cli compat __main__",
]
HEIGHT = {name: height for height, row in enumerate(ROWS) for name in row.split()}
SOURCES = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd")]


def module_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


MODULES = set(map(module_of, SOURCES))


def imports(path):
    pattern = r"^ *from rpcfast\.?([\w.]*) c?import (\([^)]*\)|.*)|^ *import rpcfast\.?([\w.]*)"
    for source, names, whole in re.findall(pattern, path.read_text(), re.MULTILINE):
        for name in re.findall(r"(?<!as )\b(?!as\b)\w+", names.partition("#")[0]) or [""]:
            submodule = f"{source}.{name}".strip(".")
            yield submodule if submodule in MODULES else source or whole or "__init__"


def test_imports_go_down_the_rows_and_have_no_cycle():
    graph = {module: set() for module in MODULES}
    for path in SOURCES:
        module = module_of(path)
        for imported in set(imports(path)) - {module}:
            rows = [HEIGHT[name.partition(".")[0]] for name in (module, imported)]
            assert rows[0] >= rows[1], f"{module} imports {imported}"
            graph[module].add(imported)
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_network_layer_knows_zeromq():
    users = {p for p in SOURCES if re.search(r"^ *(import|from) zmq", p.read_text(), re.MULTILINE)}
    assert {path.parent.name for path in users} == {"_transport"}


def test_each_extension_has_a_stub():
    assert all(path.with_suffix(".pyi").exists() for path in SOURCES if path.suffix == ".pyx")


def test_importing_loads_nothing_heavy_and_starts_no_thread(launch):
    program = """if True:
        import sys, threading, rpcfast, rpcfast.profiler
        print(threading.active_count(), {"torch", "numpy", "rich"} & sys.modules.keys())
    """
    assert launch.command(sys.executable, "-c", program).finish() == "1 set()\n"
