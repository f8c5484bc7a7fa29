"""A call sees what a local call would. Here the caller is like a notebook."""

import gc
import linecache
import logging
import sqlite3
import sys
import threading
import traceback
import types
import weakref

import cloudpickle
import numpy
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st
from mirror_cases import CASES, locally, shown
from support import eventually

import rpcfast as rpc
from rpcfast._code import gathering


def there(function, *args):
    return rpc.rpc_sync(1, function, args)


@pytest.fixture
def notebook(workers):
    """`notebook(cell)` runs a cell, and returns the globals as attributes."""
    module = types.ModuleType("__main__")
    vars(module).update(rpc=rpc, there=there)

    def run(cell):
        exec("import support, threading, numpy\nif True:" + cell, vars(module))
        return module

    return run


@pytest.mark.parametrize("name", CASES)
def test_a_program_shows_what_it_does_locally(workers, name):
    assert shown(*CASES[name], there) == shown(*CASES[name], locally)


_NAMES, _NUMBERS = st.sampled_from("ab"), st.integers(0, 3)
_READS = ["a", "b", "c[0]", "d['k']", "K.x", "K().m()", "helper()", "box.items[0]", "alias[0]"]
_EXPRESSIONS = st.lists(st.sampled_from(_READS), min_size=1, max_size=3).map(" + ".join)
_LEAVES = st.lists(st.sampled_from(_READS[:5]), min_size=1, max_size=2).map(" + ".join)
# The caller changes some names and the worker others, since neither's changes reach the other.
_STATEMENTS = st.one_of(
    st.builds("{} = {}".format, _NAMES, _NUMBERS),
    st.builds("c[0] = {}".format, _NUMBERS),
    st.builds("c = [{}]".format, _NUMBERS),
    st.builds("d['k'] += {}".format, _NUMBERS),
    st.builds("K.x = {}".format, _NUMBERS),
    st.builds("box.items = alias = {}".format, st.sampled_from(["c", "[7]"])),
    st.builds("K.m = lambda self: {}".format, _LEAVES),
    st.builds("class K(K):\n def m(self): return super().m() + {}".format, _LEAVES),
    st.builds("def helper(): return {}".format, _LEAVES),
    st.builds("def task(): log.append({}); return log[:]".format, _EXPRESSIONS),
    st.builds("show(run(lambda: ({}, alias is c)))".format, _EXPRESSIONS),
    st.sampled_from(["log = []", "show(run(task))", "show(run(count))", "show(run(K().m))"]),
)
_START = """
a, b, c, d, log, total = 0, 1, [2], {"k": 3}, [], 0
alias = c
box = types.SimpleNamespace(items=c)
class K:
    x = 4
    def m(self): return self.x
def helper(): return a
def task(): return helper()
def count():
    global total
    total += a + 1
    return total
"""


@settings(max_examples=60)
@given(st.lists(_STATEMENTS, min_size=10, max_size=30))
def test_random_programs_show_what_they_do_locally(workers, statements):
    body = "\n".join([*statements, "show(run(task), run(count))"])
    assert shown(_START, body, there) == shown(_START, body, locally)


def test_calls_that_overlap_each_see_their_own_globals(notebook):
    cell = notebook("""
        class Trainer:
            @property
            def tag(self): return seed
        def trial(last):
            global calls
            calls += 1
            support.set_event("all") if last else support.wait_event("all")
            return seed, Trainer.lr, Trainer().lr, Trainer().tag
        calls, futures = 0, []
        for seed in range(4):
            Trainer.lr = -seed
            futures.append(rpc.rpc_async(1, trial, (seed == 3,)))
        def after(): return calls, type(globals()) is dict, vars(Trainer)["lr"]
    """)
    assert rpc.futures.wait_all(cell.futures) == [(n, -n, -n, n) for n in range(4)]
    assert there(cell.after) == (4, True, -3)


def test_a_call_waits_for_one_that_assigns_the_global_that_it_replaces(notebook):
    cell = notebook("""
        def add():
            global count
            support.wait_event("add", announce="adding")
            count += 1
            return count
        futures = []
        for count in 10, 20:
            futures.append(rpc.rpc_async(1, add))
    """)
    eventually(lambda: support.out_of_band(support.is_set, "adding"))
    support.out_of_band(support.set_event, "add")
    assert rpc.futures.wait_all(cell.futures) == [11, 21]


def test_a_stream_keeps_its_globals(notebook):
    cell = notebook("""
        def steps():
            while True:
                yield scale
        scale = 1
        stream = rpc.stream(1, steps, ahead=1)
        first, scale = next(stream), 2
    """)
    assert there(eval("lambda: scale", vars(cell))) == 2
    assert [next(cell.stream) for _ in range(5)] == [1] * 5
    cell.stream.close()


def test_a_neighbour_gets_the_callers_globals_and_the_caller_keeps_its_own(notebook):
    cell = notebook("""
        model = "initial"
        class Row: pass
        def load(name):
            global model
            model = name
        def predict(row): return model, row
        def ask(worker): return rpc.rpc_sync(worker, predict, (Row(),))
    """)
    there(cell.load, "first")
    answer, row = there(cell.ask, 2)
    assert (answer, type(row)) == ("initial", cell.Row)
    rpc.rpc_sync(2, cell.load, ("second",))
    assert [there(cell.ask, n)[0] for n in (0, 1, 2)] == ["initial", "first", "second"]


def test_a_remote_object_sees_the_mirror(notebook):
    cell = notebook("""
        step = 1
        class Walker:
            def go(self): return step
        walker = rpc.remote(1, Walker)
        step = 2
    """)
    assert cell.walker.rpc_sync().go() == 1
    assert there(cell.Walker().go) == cell.walker.rpc_sync().go() == 2


def test_a_value_comes_back_after_its_class_has_gone(notebook):
    cell = notebook("""
        class Old:
            def name(self): return "old"
        kept = rpc.remote(1, Old)
    """)
    assert cell.kept.rpc_sync().name() == "old"
    gone = weakref.ref(cell.Old)
    del cell.Old
    eventually(lambda: (gc.collect(), gone())[1] is None)
    assert cell.kept.to_here().name() == "old"


def test_an_rref_can_be_a_global(notebook):
    cell = notebook("""
        kept = rpc.RRef([1])
        def fetch(): return kept.to_here()
        def pass_on(): return rpc.rpc_sync(2, fetch)
    """)
    assert there(cell.fetch) == there(cell.pass_on) == [1]


def test_a_cancelled_call_takes_no_globals_with_it(notebook):
    cell = notebook("""
        table = numpy.arange(1_000_000)
        def look(): return int(table[-1])
        rpc.rpc_async(1, look).cancel()
    """)
    assert there(cell.look) == 999_999


@pytest.mark.parametrize(
    "make", ["random.Random(0)", "numpy.random.default_rng(0)", "numpy.random.RandomState(0)"]
)
def test_no_two_calls_repeat_each_others_draws(notebook, make):
    cell = notebook(f"""
        import random
        config = {{"dice": {make}}}
        def draw(): return config["dice"].random()
        expected = {make}.random()
    """)
    draws = [rpc.rpc_sync(worker, cell.draw) for worker in (1, 2, 1, 2)]
    cell.config["lr"] = 1
    draws += [rpc.rpc_sync(worker, cell.draw) for worker in (1, 2)]
    for _ in range(3):
        cell.draw()
        draws += [there(cell.draw), there(cell.draw)]
    assert (draws[0], len(set(draws))) == (cell.expected, 12)


def test_the_threads_of_a_call_see_its_globals(notebook):
    cell = notebook("""
        from concurrent.futures import ThreadPoolExecutor
        def trial():
            with ThreadPoolExecutor(1) as threads:
                return threads.submit(lambda: (threading.Event().wait(0.05), k)[1]).result()
        futures = []
        for k in range(3):
            futures.append(rpc.rpc_async(1, trial))
    """)
    assert rpc.futures.wait_all(cell.futures) == [0, 1, 2]


def test_a_redefined_function_resets_only_the_workers_that_get_it(notebook):
    load = """
        def load():
            global model
            model = "loaded"
    """
    cell = notebook(load + "    model, predict = None, lambda: model")
    there(cell.load)
    rpc.rpc_sync(2, notebook(load).load)
    assert there(cell.predict) == "loaded"


def test_the_classes_of_a_registry_are_searched_for_once(notebook, monkeypatch):
    cell = notebook("""
        registry = []
        class Outsider:
            pass
        class Base:
            other = Outsider
            def __init_subclass__(cls):
                registry.append(cls)
            def answer(self):
                return self.number, len(registry)
        plugins = [type("Plugin", (Base,), {"number": n}) for n in range(30)]
    """)
    roots, search = [], gathering._Search
    monkeypatch.setattr(gathering, "_Search", lambda *args: roots.append(args[1]) or search(*args))
    assert [type(each) for each in there(list, [cls() for cls in cell.plugins])] == cell.plugins
    assert len(roots) < 5  # a sweep may have come between
    cell.plugins[7].number = -7
    type("Late", (cell.Base,), {})
    answers = [rpc.remote(1, cls).rpc_sync().answer() for cls in cell.plugins[6:9]]
    assert answers == [(6, 31), (-7, 31), (8, 31)]
    assert type(there(cell.Outsider)) is cell.Outsider


def test_a_mock_is_refused(notebook):
    cell = notebook("""
        from unittest import mock
        client = mock.MagicMock()
        def use(): return client.get()
    """)
    with pytest.raises(rpc.RpcError, match="global 'client'"):
        there(cell.use)


def test_a_global_that_cannot_be_sent_is_named_when_it_is_used(notebook):
    cell = notebook("""
        guard = threading.Lock()
        def work(locked):
            if locked:
                with guard: pass
            return "done"
        def load():
            global guard
            guard = threading.Lock()
    """)
    assert there(cell.work, False) == "done"
    with pytest.raises(rpc.RpcError, match=r"global 'guard': a _thread.lock.*initializer"):
        there(cell.work, True)
    there(cell.load)
    assert there(cell.work, True) == "done"


def test_an_argument_that_cannot_be_sent_is_named(workers):
    def train(epochs, model):
        pass

    model = types.SimpleNamespace(layers=[1], store={"db": sqlite3.connect(":memory:")})
    with pytest.raises(TypeError, match=r"the argument model\.store\['db'\]: cannot pickle"):
        there(train, 1, model)
    model.store["db"].close()
    lock = threading.Lock()
    with pytest.raises(TypeError, match="the function's variable lock"):
        there(lambda: lock)


def test_a_slow_check_is_logged_once(notebook, caplog):
    cell = notebook("""
        slow_table = numpy.zeros(8_000_000)
        def size(): return len(slow_table)
    """)
    with caplog.at_level(logging.WARNING, "rpcfast"):
        for _ in range(6):
            there(cell.size)
    assert caplog.text.count("'slow_table' has changed") == 1
    assert "share" in caplog.text


@pytest.mark.parametrize("drop", ["del table, size", "table = size = None"])
def test_a_worker_frees_what_the_caller_drops(notebook, drop):
    cell = notebook("""
        import weakref
        table = numpy.zeros(1000)
        def size():
            support.watched = weakref.ref(table)
        def is_freed(): return support.watched() is None
    """)
    there(cell.size)
    ours = weakref.ref(cell.table)
    notebook(" " + drop)
    eventually(lambda: ours() is None and there(cell.is_freed))


def test_a_traceback_shows_the_line_of_a_cell(notebook, monkeypatch):
    lines = ["x = 1\n", "def ratio(a, b):\n", "    return a / b\n"]
    monkeypatch.setitem(linecache.cache, "<cell 7>", (0, None, lines, "<cell 7>"))
    variables = {"__name__": "__main__"}
    exec(compile("".join(lines), "<cell 7>", "exec"), variables)
    text = "".join(
        traceback.format_exception(rpc.rpc_async(1, variables["ratio"], (1, 0)).exception())
    )
    assert '"<cell 7>", line 3, in ratio\n    return a / b' in text


def test_a_class_of_a_lazily_imported_module_goes_by_name(workers):
    rows = numpy.array([(2.5,)], [("mass", "f8")]).view(numpy.recarray)
    assert there(lambda rows: isinstance(rows, numpy.recarray) and rows[0].mass, rows) == 2.5


def test_a_module_that_is_registered_by_value_is_mirrored(workers, monkeypatch):
    module = types.ModuleType("by_value_example")
    exec("N, seen = 1, []\ndef get():\n seen.append(N)\n return seen[:]", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    cloudpickle.register_pickle_by_value(module)
    try:
        assert there(module.get) == [1]
        module.N = 2
        assert there(module.get) == [1, 2]
        assert there(lambda: module.get()) == [1, 2, 2]
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def test_a_global_tensor_gets_its_gradient(notebook):
    pytest.importorskip("torch")
    cell = notebook("""
        import torch
        from rpcfast import autograd
        weight = torch.ones(2, requires_grad=True)
        def forward(x): return (weight * x).sum()
        gradients = []
        for x in 2, 3:
            with autograd.context() as context:
                autograd.backward(context, [there(forward, x) + there(forward, x)])
                gradients.append(autograd.get_gradients(context)[weight].tolist())
    """)
    assert cell.gradients == [[4, 4], [6, 6]]


def test_a_global_parameter_is_trained_though_the_worker_has_seen_it(notebook):
    pytest.importorskip("torch")
    cell = notebook("""
        import torch
        from rpcfast import autograd, optim
        weight = torch.zeros(1, requires_grad=True)
        def forward(): return weight.sum()
        there(forward)
        optimizer = optim.DistributedOptimizer(torch.optim.SGD, [rpc.RRef(weight)], lr=1)
        for _ in range(2):
            with autograd.context() as context:
                autograd.backward(context, [there(forward)])
                optimizer.step(context)
    """)
    assert cell.weight.item() == there(cell.forward).item() == -2
