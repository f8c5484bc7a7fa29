import contextlib
import ctypes
import sys
import threading
import time

import pytest
from support import FREE_THREADED

from rpcfast import observers
from rpcfast.futures import fork
from rpcfast.profiler import profile, record_function

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def _torch_is_left_as_it_was():
    yield
    assert not torch.autograd._profiler_enabled()
    assert torch._C._len_torch_function_stack() == 0


def find(prof, name):
    (event,) = [each for each in prof.events() if each.name == name]
    return event


def count(prof, name):
    return sum(each.name == name for each in prof.events())


def test_operators_and_both_kinds_of_scope_nest():
    x = torch.ones(4, 4)
    with profile(record_shapes=True, profile_memory=True) as prof, record_function("ours"):  # noqa: SIM117
        with torch.profiler.record_function("theirs"), record_function("inner"):
            kept = torch.mm(x, x)
    chain = [find(prof, name) for name in ("ours", "theirs", "inner", "aten::mm")]
    assert [event.cpu_parent for event in chain] == [None, *chain[:-1]]
    assert chain[-1].input_shapes == [[4, 4], [4, 4]]
    assert [event.cpu_memory_usage for event in chain] == [kept.nbytes] * 4
    for event in prof.events():
        children = sum(child.cpu_time_total for child in event.cpu_children)
        assert event.self_cpu_time_total + children == pytest.approx(event.cpu_time_total)


def test_overlapping_profiles_each_get_their_own_share():
    first, second = profile(), profile(record_shapes=True)
    x = torch.ones(2)
    first.start()
    with torch.profiler.record_function("across"):
        x.neg()
        second.start()
        x.sin()
    with profile(torch_ops=False) as none:
        first.stop()
        x.cos()
    assert count(second, "aten::cos") == 1
    second.stop()
    assert [each.name for each in first.events()] == ["across", "aten::neg", "aten::sin"]
    assert [each.name for each in second.events()] == ["aten::sin", "aten::cos"]
    assert (find(first, "aten::sin").input_shapes, none.events()) == ([], [])


def test_a_stop_from_another_thread_frees_this_one():
    prof = profile(with_flops=True)
    prof.start()
    torch.ones(1)
    fork(prof.stop).wait()
    torch.ones(1)
    deadline = time.monotonic() + 10
    while torch.autograd._profiler_enabled() and time.monotonic() < deadline:
        time.sleep(0.001)
    assert not torch.autograd._profiler_enabled()
    assert count(prof, "aten::ones") == 1


def test_operators_of_a_thread_that_ends_before_the_profile():
    prof = profile()
    thread = threading.Thread(target=lambda: (prof.start(), torch.ones(1)))
    thread.start()
    thread.join()
    prof.stop()
    assert count(prof, "aten::ones") == 1


def test_other_threads_show_the_operators_inside_their_scopes():
    with profile() as prof:
        fork(record_function("far")(torch.ones), 1).wait()
    assert find(prof, "aten::ones").cpu_parent is find(prof, "far")


def test_a_suspended_generator_gets_no_operators():
    @record_function("generator")
    def produce():
        yield torch.ones(1)

    with profile() as prof, record_function("loop"):
        for item in produce():
            item.neg()
    assert find(prof, "aten::ones").cpu_parent.name == "generator"
    assert find(prof, "aten::neg").cpu_parent.name == "loop"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("legacy", [True, False])
def test_beside_torchs_own_profiler(ours_first, legacy):
    with torch.profiler.profile():  # its first start imports modules, which may run operators
        pass
    ours = profile()
    theirs = (torch.autograd.profiler_legacy if legacy else torch.profiler).profile()
    outer, inner = (ours, theirs) if ours_first else (theirs, ours)
    with outer:
        torch.ones(1)
        with inner, record_function("scope"):
            torch.ones(1)
        torch.ones(1)
    their_events = theirs.function_events if legacy else theirs.events()
    counts = count(ours, "aten::ones"), sum(each.name == "aten::ones" for each in their_events)
    assert counts == ((3, 1) if ours_first else (1, 3))
    assert [each.name for each in find(ours, "scope").cpu_children] == ["aten::ones"]


@pytest.mark.filterwarnings("ignore")
def test_torchs_scopes_may_span_the_start_and_stop_of_its_profiler(capfd):
    theirs = torch.profiler.profile()
    with profile() as ours:
        with torch.profiler.record_function("over the start"):
            theirs.start()
            torch.ones(1)
        with torch.profiler.record_function("over the stop") as scope:
            theirs.stop()
            assert torch.autograd._profiler_enabled()
            torch.zeros(1)
    assert find(ours, "aten::ones").cpu_parent.name == "over the start"
    # Old versions of torch leave out a scope that is open when their profiler stops.
    reported = sum(each.name == scope.name for each in theirs.events())
    assert (count(ours, scope.name), count(ours, "aten::zeros")) == (reported, 1)
    assert "Exception" not in capfd.readouterr().err


def test_paused_hides_operators_too():
    with profile() as prof:
        with observers.paused(), observers.paused():
            torch.ones(1)
            assert prof.events() == []
            torch.ones(1)
        torch.zeros(1)
    assert (count(prof, "aten::ones"), count(prof, "aten::zeros")) == (0, 1)


def ones(*shape):
    return torch.ones(shape)


WORK = {
    "mm": lambda: ones(3, 4) @ ones(4, 5),
    "batched": lambda: ones(2, 3, 40, 50) @ ones(2, 3, 50, 60),
    "linear": lambda: nn.functional.linear(ones(7, 3, 4), ones(5, 4), ones(5)),
    "baddbmm": lambda: torch.baddbmm(ones(2, 3, 5), ones(2, 3, 4), ones(2, 4, 5)),
    "conv": lambda: torch.conv2d(ones(2, 4, 17, 19), ones(6, 2, 3, 2), None, (2, 3), 1, (2, 1), 2),
    "same": lambda: torch.conv2d(ones(4, 9, 9), weight=ones(6, 4, 3, 3), padding="same"),
    "conv training": lambda: train(nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)),
    "unbatched": lambda: train(nn.Conv1d(4, 6, 3), nn.Conv1d(6, 4, 3, groups=2), shape=(4, 9)),
    "transposed": lambda: train(nn.Conv2d(4, 5, 3), nn.ConvTranspose2d(5, 3, 3, 2)),
    "frozen": lambda: train(nn.Conv2d(4, 5, 3), nn.Conv2d(5, 3, 3).requires_grad_(False)),
    "autocast": torch.autocast("cpu")(lambda: train(nn.Conv2d(4, 5, 3), nn.Linear(7, 2))),
}


def train(*layers, shape=(2, 4, 9, 9)):
    nn.Sequential(*layers)(ones(*shape)).sum().backward()


def counted_in(prof):
    return sum(each.flops for each in prof.key_averages() if each.key != "aten::add_")


@pytest.mark.parametrize("kind", WORK)
def test_flops_agree_with_torchs_counter(kind):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        WORK[kind]()
    with profile(with_flops=True) as prof:
        WORK[kind]()
    assert counted_in(prof) == counter.get_total_flops() > 0


@pytest.mark.skipif(torch.__version__ < "2.13", reason="2.8 has no fused kernel for shared keys")
def test_flops_of_attention_and_its_backward():
    query, key = ones(2, 4, 8, 16).requires_grad_(), ones(2, 2, 32, 16)
    with profile(with_flops=True) as prof:
        nn.functional.scaled_dot_product_attention(
            query, key, key, enable_gqa=True
        ).sum().backward()
    product = 2 * (2 * 4 * 8 * 32 * 16)
    assert counted_in(prof) == (2 + 5) * product


def test_flops_under_vmap_are_those_of_all_samples():
    left, right = ones(50, 3, 4), ones(50, 4, 6)
    with profile(with_flops=True) as prof:
        torch.vmap(torch.mm)(left, right)
    assert counted_in(prof) == 50 * 2 * 3 * 4 * 6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("beside_torchs_profiler", [False, True])
def test_an_operator_counts_once_under_python_dispatch_and_autocast(beside_torchs_profiler):
    from torch.utils.flop_counter import FlopCounterMode

    x = ones(8, 8)
    theirs = torch.profiler.profile() if beside_torchs_profiler else contextlib.nullcontext()
    with profile() as prof, theirs:
        with FlopCounterMode(display=False):
            torch.mm(x, x)
        with torch.autocast("cpu"):
            torch.mm(x, x)
    assert count(prof, "aten::mm") == 2


@pytest.mark.parametrize("settings", [{}, {"with_flops": True}], ids=["plain", "flops"])
@pytest.mark.parametrize("place", ["main", "thread"])
def test_torch_holds_no_more_than_max_events_allows(place, settings):
    def work():
        x, made, deadline = ones(2).requires_grad_(), 0, time.monotonic() + 30
        x.register_hook(lambda _: time.sleep(0.001))  # where the profiler must not be restarted
        with profile(max_events=10, **settings) as prof:
            while not prof.dropped:  # which, unlike reading the events, asks nothing of torch
                assert time.monotonic() < deadline
                x.sum().backward()
                made += 1
        with profile(**settings) as one:
            x.sum().backward()
        assert len(prof.events()) == 10 and sys.gettrace() is tracer
        assert prof.dropped >= made * len(one.events()) - 20

    if place == "thread" and (FREE_THREADED or not hasattr(ctypes.pythonapi, "_PyEval_SetTrace")):
        pytest.skip("this Python lets only the main thread be interrupted")
    tracer = sys.gettrace()
    work() if place == "main" else fork(work).wait()


def test_torch_has_its_own_functions_back_after_a_profile():
    own = torch.autograd.profiler._enable_profiler
    with profile():
        assert torch.autograd.profiler._enable_profiler is not own
    assert torch.autograd.profiler._enable_profiler is own


def test_flops_of_add_and_mul_count_the_broadcast_result():
    with profile(with_flops=True) as prof:
        (ones(3, 1) + ones(4)) * 2
        ones(3, 4) @ ones(4)
    assert [find(prof, f"aten::{name}").flops for name in ("add", "mul", "mv")] == [12, 12, 24]
    assert find(prof, "aten::add").input_dtypes[:2] == ["float32", "float32"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer1 = nn.Sequential(nn.Tanh())
        self.heads = nn.ModuleList([nn.Sigmoid()])

    def forward(self, x, branch):
        return self._impl(x) if branch else self.heads[0](x)

    def _impl(self, x):
        with record_function("scope"):
            return self.layer1(x).neg()


def test_module_paths():
    with profile(with_modules=True) as prof:
        Net()(ones(2), True)
        Net()(ones(2), False)
    impl = "TOP(Net)::forward.SELF(Net)::_impl"
    paths = [find(prof, name).module_hierarchy for name in ("scope", "aten::neg", "aten::tanh")]
    assert paths == [impl, impl, f"{impl}.layer1(Sequential)::forward.0(Tanh)::forward"]
    branch = find(prof, "aten::sigmoid").module_hierarchy
    assert branch == "TOP(Net)::forward.heads.0(Sigmoid)::forward"


@pytest.mark.filterwarnings("ignore")
def test_the_python_calls_that_torchs_profiler_records_are_no_operators():
    with profile() as ours, torch.profiler.profile(with_stack=True):
        ones(1)
    assert count(ours, "aten::ones") == 1
    assert all(each.name.startswith("aten::") for each in ours.events())
