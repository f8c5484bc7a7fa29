"""Settings as people type them, and the messages for those that make no sense."""

import pytest
from groups import local_url

import rpcfast as rpc


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("transport", " TCP ", "tcp"),
        ("encrypt", "False\r", False),
        ("heartbeat_timeout", " 2.5", 2.5),
        ("port_range", "4000 - 4010", (4000, 4010)),
        ("bind_address", " [::1] ", "::1"),
    ],
)
def test_untidy_variables_work(monkeypatch, field, text, value):
    monkeypatch.setenv(f"RPCFAST_{field.upper()}", text)
    assert getattr(rpc.Options(), field) == value


@pytest.mark.parametrize(
    "setting",
    [
        "RANK=one",
        "WORLD_SIZE=0",
        "MASTER_PORT=70000",
        "MASTER_ADDR=localhost:1",
        "RPCFAST_TRANSPORT=udp",
        "RPCFAST_ENCRYPT=maybe",
        "RPCFAST_HEARTBEAT_TIMEOUT=soon",
        "RPCFAST_PORT_RANGE=9-1",
        "RPCFAST_ADVERTISE_ADDRESS=0.0.0.0",
        "RPCFAST_BIND_ADDRESS=192.0.2.255:1",
        "RPCFAST_SECRET= ",
    ],
)
def test_a_bad_value_names_its_variable(monkeypatch, setting):
    name, value = setting.split("=")
    monkeypatch.setenv("MASTER_PORT", local_url().rpartition(":")[2])
    monkeypatch.setenv(name, value)
    with pytest.raises((ValueError, rpc.StartupError), match=name):
        rpc.init_rpc()


def test_fields_are_checked_when_assigned():
    options = rpc.Options(init_method=" TCP://localhost:1 ", secret="hidden")
    assert options.init_method == "tcp://localhost:1"
    assert "hidden" not in repr(options)
    with pytest.raises(ValueError, match="rpc_timeout"):
        options.rpc_timeout = -1
    with pytest.raises(TypeError, match="encrypt"):
        options.encrypt = "no"
    with pytest.raises(AttributeError, match="no field 'timeout'"):
        options.timeout = 1
