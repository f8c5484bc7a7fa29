"""Scripts with a guard, which their workers import, and peers that each run the script."""

import sys
import textwrap

import pytest
from cases import check, names_in
from mirror_cases import CASES, PRELUDE, locally, shown
from support import free_port


@pytest.mark.parametrize("name", CASES)
def test_a_guarded_script_shows_what_it_does_locally(launch, long, name):
    quick = ("hooks", "enums", "globals_that_share", "sentinels", "a_redefined", "a_generator")
    if not long and not name.startswith(quick):
        pytest.skip("only with --long")
    top, body = CASES[name]
    start = "with rpcfast.LocalCluster(1):\n" + textwrap.indent(body, "    ")
    source = f"""{PRELUDE}{top}
import rpcfast
def run(function, *args): return rpcfast.rpc_sync(1, function, args)
def show(*values): print(repr(values))
if __name__ == "__main__":
{textwrap.indent(start, "    ")}"""
    assert launch.script(source).finish().splitlines() == shown(top, body, locally)


GUARDED = """
import copyreg, pickle, sqlite3, sys, threading
import rpcfast as rpc
from cases import cases_in, report

LOCK = threading.Lock()
STATE = {"lock": LOCK, "rate": 1}
CONNECTION = None
HOOKS = []
STORE, SCALE = sqlite3.connect(":memory:"), 1

class Tally:
    guard = threading.RLock()
    def __init__(self): self.lock, self.n = threading.Lock(), 0
    def add(self):
        with self.lock, self.guard:
            self.n += 1
            return self.n
TALLY = Tally()

class Odd:
    def __init__(self, how="made"): self.how = how
copyreg.pickle(Odd, lambda odd: (Odd, ("reduced",)))

class Unused:
    pass

def there(function, *args): return rpc.rpc_sync(1, function, args)
def rate():
    with STATE["lock"]:
        return STATE["rate"], STATE["lock"] is LOCK
def query(): return CONNECTION.execute("select 1").fetchone()

def case_a_lock_stays_the_imports():
    for STATE["rate"] in 2, 3:
        assert there(rate) == (STATE["rate"], True)

def case_an_object_with_a_lock_keeps_its_state():
    assert [there(lambda: TALLY.add()) for _ in range(3)] == [1, 2, 3]
    assert TALLY.n == 0

def case_what_the_import_lacks_is_named():
    global CONNECTION
    CONNECTION = sqlite3.connect(":memory:")
    assert "'CONNECTION'" in str(rpc.rpc_async(1, query).exception())

def case_a_replaced_lock_is_not_mistaken_for_the_imports():
    global LOCK
    LOCK = threading.Lock()
    assert "'LOCK'" in str(rpc.rpc_async(1, lambda: LOCK.locked()).exception())

def case_a_class_keeps_what_the_import_registered():
    assert there(lambda: pickle.loads(pickle.dumps(Odd())).how) == "reduced"

def case_a_class_that_no_call_has_used_comes_back_as_ours():
    assert type(there(pickle.loads, pickle.dumps(Unused()))) is Unused

def case_a_connection_that_the_guard_replaces_is_not_the_imports():
    assert "'STORE'" in str(rpc.rpc_async(1, lambda: STORE.total_changes).exception())

def case_a_global_that_no_code_names_is_not_stale():
    assert "'SCALE'" in str(rpc.rpc_async(1, scale_in_secret).exception())
    assert there(lambda: SCALE) == 10

def scale_in_secret(): return sys._getframe().f_globals["SCALE"]
def set_up():
    global LOCK, SCALE
    with LOCK:
        SCALE = 10

if __name__ == "__main__":
    STORE = sqlite3.connect(":memory:")
    set_up()
    with rpc.LocalCluster(1):
        report(*cases_in(globals()))
"""


@pytest.fixture(scope="module")
def guarded(launch_once):
    return launch_once.script(GUARDED).finish()


@pytest.mark.parametrize("name", names_in(GUARDED))
def test_guarded(guarded, name):
    check(guarded, name)


PEERS = """
import functools, os, threading
import rpcfast as rpc
from cases import cases_in, report
import support

RANK = os.environ["RANK"]
LOCK, SEEN, policy = threading.Lock(), [], None

def there(function, *args): return rpc.rpc_sync(1, function, args)
def scale(factor):
    return lambda f: functools.wraps(f)(lambda: factor[0] * f())
class Box:
    made, rank = 0, None
    def __init__(self): Box.made += 1
    @staticmethod
    def whose(): return Box.rank
class Settings:
    size = 1
def whose():
    with LOCK:
        return RANK
def greedy(): return RANK
def act(): return policy()
def helper(): return "shared"
def outer(): return helper(), RANK
def ours(): return "shared"
def theirs(): return "shared"
def uses_theirs(): return theirs()
@scale([2])
def price(): return 1

Box.rank, policy = RANK, greedy if RANK == "1" else None
rpc.init_rpc()
def late():
    SEEN.append(1)
    return len(SEEN), RANK
if RANK == "1":
    def ours(): return "the callee's"
    def theirs(): return "the callee's"
rpc.barrier()

def case_a_shared_definition_has_the_callees_globals():
    assert (there(whose), there(act), there(Box.whose), there(lambda f: f(), whose)) == ("1",) * 4

def case_a_shared_class_is_the_callees():
    assert type(there(Box)) is Box
    assert (there(lambda: Box.made), there(getattr, Box(), "rank")) == (1, "1")

def case_a_definition_after_init_rpc_is_shared_too():
    assert [there(late) for _ in range(50)] == [(n, "1") for n in range(1, 51)]

def case_other_code_is_mirrored_and_calls_the_callees_own():
    global table
    table = {"whose": whose}
    assert there(lambda: (RANK, whose(), table["whose"]())) == ("0", "1", "1")

def case_what_the_caller_redefines_is_sent():
    global helper, price, Settings
    def helper(): return "new"
    price = scale([3])(price.__wrapped__)
    Settings = type("Settings", (), {"size": 2, "grow": lambda self: 3})
    assert (there(outer), there(price), there(getattr, Settings(), "size")) == (("new", "0"), 3, 2)

def case_what_the_callee_redefines_is_not_run():
    assert there(ours) == "shared"
    assert "has redefined" in str(rpc.rpc_async(1, uses_theirs).exception())
    support.eventually(lambda: not rpc.rpc_async(1, uses_theirs).exception())
    assert there(uses_theirs) == "shared"

def case_a_task_has_the_callees_globals():
    with rpc.Executor() as pool:
        assert [*pool.map(lambda f: f(), [whose] * 3), pool.submit(whose).result()] == ["1"] * 4

if RANK == "0":
    report(*cases_in(globals()))
rpc.shutdown()
"""


@pytest.fixture(scope="module")
def peers(launch_once):
    return "".join(each.finish() for each in launch_once.ranks(PEERS, 2))


@pytest.mark.parametrize("name", names_in(PEERS))
def test_peers(peers, name):
    check(peers, name)


ACROSS_VERSIONS = """
import os
import rpcfast as rpc
from rpcfast._cluster import group, join

group.PYTHON = join.PYTHON = "python " + os.environ["RANK"]
class Row:
    pass
def same(row): return os.environ["RANK"], row
def differs(): return %r

rpc.init_rpc()
if os.environ["RANK"] == "0":
    rank, row = rpc.rpc_sync(1, same, (Row(),))
    print(rank, type(row) is Row, rpc.rpc_async(1, differs).exception())
rpc.shutdown()
"""


def test_peers_of_two_pythons_compare_their_source(launch):
    group = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [launch.script(ACROSS_VERSIONS % rank, env=group | {"RANK": rank}) for rank in (0, 1)]
    first, _ = (each.finish() for each in ranks)
    assert first.startswith("1 True The callee runs another version of Python")


def test_a_package_and_a_folder_are_imported_like_a_script(launch):
    package = launch.folder / "tool"
    package.mkdir()
    (package / "__init__.py").write_text("FIRST = 1")
    source = """
        import threading, rpcfast as rpc
        if __package__:
            from . import FIRST
        LOCK = threading.Lock()
        if __name__ == "__main__":
            with rpc.LocalCluster(1):
                print(rpc.rpc_sync(1, lambda: LOCK.locked()))
    """
    (package / "__main__.py").write_text(textwrap.dedent(source))
    runs = [launch.command(sys.executable, *words) for words in (["-m", "tool"], ["tool"])]
    assert [run.finish() for run in runs] == ["False\n"] * 2


def test_a_script_without_a_guard_is_not_run_again(launch):
    script = """
        import pickle, rpcfast as rpc
        print("once")
        class Row:
            pass
        with rpc.LocalCluster(1):
            print(type(pickle.loads(rpc.rpc_sync(1, pickle.dumps, (Row(),)))) is Row)
    """
    assert launch.script(script).finish() == "once\nTrue\n"


def test_a_child_that_cannot_import_the_script_is_reported(launch):
    script = """
        import rpcfast as rpc
        def anything():
            pass
        if __name__ == "__main__":
            rpc.LocalCluster(1).__enter__()
        else:
            raise ImportError("only in the child")
    """
    output = launch.script(script).finish(status=1)
    assert "only in the child" in output
    assert "StartupError" in output
