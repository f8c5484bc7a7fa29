"""Settings as people type them, and the messages for those that make no sense."""

import random
import re

import pytest
from groups import local_url

import rpcfast as rpc
from rpcfast._cluster.rendezvous_location import host_and_port
from rpcfast._config.options import split_address
from rpcfast._transport.addresses import tcp_endpoint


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


PIECES = "a|b.c|10.0.0.1|::1|fe80::1|%eth0|[|]|:|:80|:0|:65536|*|-|7|/|?x=1| |\n|\0|@|;|é|\u0663"


@pytest.mark.parametrize(
    "field", ["init_method", "bind_address", "advertise_address", "port_range"]
)
def test_any_text_is_an_address_or_names_its_field(field, long):
    chance, accepted = random.Random(0), 0
    for _ in range(500_000 if long else 5000):
        text = "".join(chance.choices(PIECES.split("|"), k=chance.randint(1, 4)))
        try:
            options = rpc.Options(**{field: "tcp://" * (field == "init_method") + text})
        except ValueError as error:
            assert field in str(error) and str(error).isprintable()
            continue
        accepted, value = accepted + 1, getattr(options, field)
        assert getattr(rpc.Options(**{field: value}), field) == value  # as a worker reads it again
        if field == "port_range":
            assert 0 < value[0] <= value[1] < 65536
        else:
            host, port = (host_and_port if field == "init_method" else split_address)(value)
            assert re.fullmatch(r"[\w.:%*-]+", host)
            assert host_and_port(tcp_endpoint(host, port or 1)) == (host, port or 1)
    assert accepted > 20
