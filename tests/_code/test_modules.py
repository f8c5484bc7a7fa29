"""A worker runs the caller's version of the user's modules, or the call raises."""

import importlib
import os
import sys
import textwrap

import pytest
from support import eventually, free_port

import rpcfast as rpc


def there(function, *args, to=1):
    return rpc.rpc_sync(to, function, args)


@pytest.fixture
def write(workers, tmp_path, monkeypatch):
    """`write(name, source)` makes or edits a module in a folder that is new on the path."""
    monkeypatch.syspath_prepend(tmp_path)
    written = set()

    def write(name, source):
        path = tmp_path / f"{name}.py"
        later = path.stat().st_mtime + 2 if path.exists() else None
        path.write_text(source)
        if later:  # Python tells a cached file's age only to the second
            os.utime(path, (later, later))
        importlib.invalidate_caches()
        written.add(name)

    yield write
    for name in written:
        sys.modules.pop(name, None)


def test_a_modules_variables_belong_to_each_process_but_a_lambda_takes_ours(write):
    write("counts", "N = 1\ndef get(): return N\ndef getter(): return lambda: N\n")
    import counts

    counts.N = 2
    assert (there(counts.get), there(counts.getter())) == (1, 2)


def test_a_reload_reaches_every_local_worker(write):
    write("rates", "def rate(): return 1\n")
    write("bills", "import rates\ndef bill(): return rates.rate()\n")
    import bills
    import rates

    old = rates.rate
    assert there(bills.bill) == there(bills.bill, to=2) == 1
    write("rates", "def rate(): return 2000\n")
    assert there(bills.bill) == 1
    importlib.reload(rates)
    assert there(rpc.rpc_sync, 2, bills.bill) == there(bills.bill) == 2000
    assert there(old) == 1


def test_a_module_that_is_imported_again_reaches_them_too(write):
    write("again", "def get(): return 1\n")
    assert there(importlib.import_module("again").get) == 1
    write("again", "def get(): return 20\n")
    del sys.modules["again"]
    assert there(importlib.import_module("again").get) == 20


def test_a_file_that_is_edited_and_not_reloaded_changes_nothing(write):
    write("steady", "def get(): return 1\n")
    import steady

    assert there(steady.get) == 1
    write("steady", "def get(): return 20\n")
    assert there(steady.get, to=2) == 1


def test_a_file_that_was_edited_before_it_was_seen_is_refused(write):
    write("early", "def get(): return 1\n")
    import early

    write("early", "def get(): return 20\n")
    with pytest.raises(rpc.RpcError, match=r"'early' was edited.*importlib\.reload"):
        there(early.get)
    assert there(abs, -1) == 1
    importlib.reload(early)
    assert there(early.get) == 20


def test_autoreload_reaches_functions_that_other_modules_hold(launch):
    pytest.importorskip("IPython")
    (launch.folder / "helper.py").write_text("def version():\n    return 1\n")
    (launch.folder / "user.py").write_text("from helper import version\nask = lambda: version()\n")
    edit = "open('helper.py', 'w').write('def version():\\n    return 22\\n')"
    cells = [
        "%load_ext autoreload\n%autoreload 2\nimport os, time, user, rpcfast as rpc",
        "cluster = rpc.LocalCluster(1); cluster.start(); print(rpc.rpc_sync(1, user.ask))",
        f"_ = {edit}; os.utime('helper.py', (time.time() + 5,) * 2)",
        "print(user.ask(), rpc.rpc_sync(1, user.ask)); cluster.close()",
    ]
    shell = f"""if True:
        from IPython.core.interactiveshell import InteractiveShell
        for cell in {cells!r}:
            InteractiveShell.instance().run_cell(cell).raise_error()
    """
    process = launch.command(sys.executable, "-c", shell, env={"IPYTHONDIR": launch.folder})
    assert process.finish().splitlines() == ["1", "22 22"]


EDITED_IN_PLACE = """
import os, time
from IPython.core.interactiveshell import InteractiveShell

MODULE = '''
import enum
LIMIT = {}
class Mode(enum.Enum):
    FAST = 1
class Base:
    def size(self): return LIMIT
class Box(Base):
    depth = {}
    def size(self): return super().size() + self.depth
    {}
'''
def edit(number, *values):
    with open("helper.py", "w") as file: file.write(MODULE.format(*values))
    os.utime("helper.py", (time.time() + 5 * number,) * 2)
def cell(text): InteractiveShell.instance().run_cell(text).raise_error()

edit(0, 1, 1, "")
cell("%load_ext autoreload\\n%autoreload 2")
cell('''
import helper, rpcfast as rpc
from helper import Box, Mode
pool, box, mode = rpc.Executor(1), Box(), Mode.FAST
def look():
    is_current = isinstance(box, helper.Box) and mode is helper.Mode.FAST
    return box.size(), Box.depth, hasattr(box, "new"), is_current
''')
EDITS = (1, 1, ""), (2, 1, ""), (2, 3, ""), (2, 3, "def new(self): pass")
for number, values in enumerate(EDITS):
    if number: edit(number, *values)
    cell("print(pool.submit(look).result()[:3], pool.submit(look).result() == look())")
"""


def test_autoreload_reaches_constants_and_the_classes_of_old_objects(launch):
    pytest.importorskip("IPython")
    env = {"IPYTHONDIR": launch.folder}
    output = launch.command(sys.executable, "-c", EDITED_IN_PLACE, env=env).finish()
    seen = (2, 1, False), (3, 1, False), (5, 3, False), (5, 3, True)
    assert output.splitlines() == [f"{each} True" for each in seen]


def test_a_peer_with_another_version_refuses_and_one_that_lacks_it_imports_ours(launch):
    for rank, value in enumerate((1, 2)):
        (folder := launch.folder / str(rank)).mkdir()
        (folder / "rates.py").write_text(f"def rate(): return {value}\n")
        (folder / "bills.py").write_text("import rates\ndef bill(): return rates.rate()\n")
        (folder / "steady.py").write_text("def get(): return 5\n")
    (launch.folder / "0/only.py").write_text("def get(): return 7\n")
    source = """
        import os, sys, rpcfast as rpc
        sys.path.insert(0, os.environ["RANK"])
        import bills, steady
        rpc.init_rpc()
        if os.environ["RANK"] == "0":
            import only
            print(rpc.rpc_sync(1, steady.get), rpc.rpc_sync(1, only.get))
            print(rpc.rpc_async(1, bills.bill).exception())
        rpc.shutdown()
    """
    output, _ = (each.finish() for each in launch.ranks(source, 2))
    assert output.startswith("5 7\nThis worker runs another version of the module 'rates'")


@pytest.fixture
def standing(launch, tmp_path_factory):
    """Starts a worker that has none of the test's files, and gives `client(source)`."""
    url, empty = f"tcp://127.0.0.1:{free_port()}", tmp_path_factory.mktemp("empty")
    start = (
        f"import os, runpy; os.chdir({str(empty)!r}); runpy.run_module('rpcfast', None, '__main__')"
    )
    words = "worker", "--join", url, "--name", "far"
    launch.command(sys.executable, "-P", "-c", start, *words).expect("serving")
    prelude = f"import importlib, sys, rpcfast as rpc\nrpc.connect({url!r})\n"
    prelude += "def there(f, *args): return rpc.rpc_sync('far', f, args)\n"
    return lambda source: launch.command(
        sys.executable, "-B", "-c", prelude + textwrap.dedent(source)
    )


def write_package(folder, offset):
    (folder / "lab").mkdir(exist_ok=True)
    (folder / "lab/__init__.py").write_text("")
    (folder / "lab/units.py").write_text(f"KILO = 1000 + {offset}\n")
    model = "def grams(x):\n    from . import units\n    return x * units.KILO\n"
    (folder / "lab/model.py").write_text(model + "def fail():\n    return 1 / 0\n")


def test_one_driver_after_another_runs_its_own_code_and_leaves_nothing(launch, standing):
    for offset in 0, 1:
        write_package(launch.folder, offset)
        output = standing("""
            from lab import model
            print(there(model.grams, 2), rpc.rpc_async("far", model.fail).exception().__cause__)
        """).finish()
        assert output.startswith(f"{2000 + 2 * offset} ")
        assert "return 1 / 0" in output
    look = "print(there(lambda: [name for name in sys.modules if name.startswith('lab')]))"
    eventually(lambda: standing(look).finish() == "[]\n")


def test_two_drivers_with_two_versions_are_not_mixed_up(launch, standing):
    (launch.folder / "app.py").write_text("def version(): return 1\n")
    first = standing("import app\nprint(there(app.version))\ninput()\nprint(there(app.version))")
    first.expect("1")
    (launch.folder / "app.py").write_text("def version(): return 22\n")
    second = standing("import app\nprint(rpc.rpc_async('far', app.version).exception())")
    assert "another version of the module 'app'" in second.finish()
    first.tell()
    assert first.finish() == "1\n1\n"


def test_a_missing_installed_package_is_named_with_the_host(launch, standing):
    (packages := launch.folder / "site-packages").mkdir()
    (packages / "installed_here.py").write_text("def get(): return 1\n")
    output = standing("""
        import socket
        sys.path.append("site-packages")
        import installed_here
        def lazily():
            import installed_here
        for function in installed_here.get, lambda: installed_here.get(), lazily:
            text = str(rpc.rpc_async("far", function).exception())
            print("installed_here" in text, socket.gethostname() in text)
    """).finish()
    assert output == "True True\n" * 3


def test_a_member_with_its_own_program_builds_a_service_from_the_deployers_modules(launch):
    url = f"tcp://127.0.0.1:{free_port()}"
    hub = f"""if True:
        import rpcfast as rpc
        rpc.init_rpc("hub", rpc_backend_options=rpc.Options(init_method={url!r}))
        print("ready"), input()
    """
    launch.command(sys.executable, "-P", "-c", hub).expect("ready")
    deploy = f"import app, rpcfast as rpc\nrpc.connect({url!r})\n%s\n"
    deploy += "print(rpc.lookup('app').rpc_sync().version())"
    steps = "rpc.start_service('app', app.App)", "rpc.lookup('app').update(app.App)"
    for version, step in zip((1, 22), steps, strict=True):
        source = f"class App:\n    def version(self): return {version}\n"
        (launch.folder / "app.py").write_text(source)
        assert launch.command(sys.executable, "-B", "-c", deploy % step).finish() == f"{version}\n"


def test_two_drivers_lazy_imports_are_not_mixed_up(launch, standing):
    ask = "def get():\n    import rate\n    return rate.VALUE\n"
    (launch.folder / "rate.py").write_text("VALUE = 1\n")
    first = standing(ask + "print(there(get))\ninput()\nprint(there(get))")
    first.expect("1")
    (launch.folder / "rate.py").write_text("VALUE = 22\n")
    standing(ask + "print(there(get))\ninput()").expect("22")
    (launch.folder / "rate.py").write_text("VALUE = 1\n")
    first.tell()
    assert "another version of the module 'rate'" in first.finish(1)


APP = """
from kinds import Kind
class Request: pass
class App:
    def answer(self, kind, request):
        import rate
        return %d, rate.VALUE, kind is Kind.A, isinstance(request, Request)
"""


def write_app(folder, version):
    (folder / "kinds.py").write_text("import enum\nclass Kind(enum.Enum):\n    A = 1\n")
    (folder / "rate.py").write_text(f"VALUE = {version}\n")
    (folder / "app.py").write_text(APP % version)


def test_a_service_keeps_its_modules_through_an_update_that_fails(launch, standing):
    ask = "import app\nprint(rpc.lookup('app').rpc_sync().answer(app.Kind.A, app.Request()))"
    write_app(launch.folder, 1)
    standing("import app\nrpc.start_service('app', app.App)").finish()
    write_app(launch.folder, 22)
    update = "import app\nrpc.lookup('app').update(app.App, %r)"
    assert "TypeError" in standing(update % (["too many"],)).finish(1)
    write_app(launch.folder, 1)
    assert standing(ask).finish() == "(1, 1, True, True)\n"
    write_app(launch.folder, 333)
    standing(update % ([],)).finish()
    assert standing(ask).finish() == "(333, 333, True, True)\n"


def test_a_lazy_import_is_not_a_services_older_copy(write):
    write("rate", "VALUE = 1\n")
    source = "class App: pass\ndef rate():\n    import rate\n    return rate.VALUE\n"
    write("lazy_app", source)
    app = importlib.import_module("lazy_app")
    service = rpc.start_service("lazy", app.App, on=1)
    write("rate", "VALUE = 22\n")
    assert there(app.rate) == 22
    service.stop()


def test_a_driver_with_an_edited_service_can_send_another_module(launch, standing):
    write_app(launch.folder, 1)
    standing("import app\nrpc.start_service('app', app.App)").finish()
    write_app(launch.folder, 22)
    (launch.folder / "job.py").write_text("def run(): return 5\n")
    assert standing("import job\nprint(there(job.run))").finish() == "5\n"
