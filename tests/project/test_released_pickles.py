"""What users pickled with the first release loads, and what they pickle now names public paths."""

import pickle
import pickletools
import sys
from pathlib import Path

import pytest

import rpcfast as rpc
from rpcfast.profiler import profile, record_function

STORED = Path(__file__).with_name("first_release")


def stored(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def private_modules(value):
    data = pickle.dumps(value)
    assert type(pickle.loads(data)) is type(value)
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    return {text for text in texts if text.startswith("rpcfast.") and "._" in text}


@pytest.mark.parametrize("name", ["settings", "errors", "profile"])
def test_they_load_in_a_process_that_has_imported_nothing(launch, name):
    program = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    launch.command(sys.executable, "-c", program, STORED / f"{name}.pickle").finish()


def test_settings():
    options, backend, worker = values = stored("settings")
    expected = rpc.Options(rpc_timeout=7, init_method="tcp://127.0.0.1:21234", init_timeout=0.1)
    fields = [name for name in dir(expected) if name[0] != "_"]
    for name in fields:
        assert callable(getattr(expected, name)) or getattr(options, name) == getattr(
            expected, name
        )
    assert backend is rpc.BackendType.TENSORPIPE
    assert worker == rpc.WorkerInfo("worker1", 1)
    assert not private_modules(values)


def test_errors():
    *errors, remote_traceback = stored("errors")
    by_name = {type(error).__name__: error for error in errors}
    assert len(by_name) == 11
    assert all(isinstance(error, rpc.RpcError) for error in errors)
    assert isinstance(by_name["StartupTimeout"], TimeoutError)
    assert isinstance(by_name["NoGroup"], ConnectionError)
    assert "no spaces" in str(by_name["InvalidName"])
    assert (str(by_name["WorkerLost"]), by_name["WorkerLost"].worker) == ("text", None)
    assert "invalid literal" in str(remote_traceback)
    assert not private_modules(errors)


def test_profiles():
    events, averages = values = stored("profile")
    assert events[0].name == "load" and events[0].cpu_time_total > 0
    assert any("abs" in event.name for event in events) and all(map(repr, events))
    assert "load" in averages.table() and "abs" in averages.table()
    with profile(torch_ops=False) as prof, record_function("new"):
        pass
    assert not private_modules([values, prof.events(), prof.key_averages()])


def test_an_optimizer_checkpoint(cluster):
    torch = pytest.importorskip("torch")
    from rpcfast.optim import DistributedOptimizer

    cluster(0)
    parameter = rpc.RRef(torch.nn.Parameter(torch.ones(2)))
    optimizer = DistributedOptimizer(torch.optim.Adam, [parameter])
    optimizer.load_state_dict(stored("optimizer"))
    state = optimizer.state_dict()
    assert (state["state"][0]["step"], state["param_groups"][0]["lr"]) == (1, 0.5)
    assert not private_modules(state)
