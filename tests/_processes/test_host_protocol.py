"""What a driver makes of the bytes that come from a launcher."""

import base64
import random
from types import SimpleNamespace

import pytest

from rpcfast._processes import host_protocol
from rpcfast._processes.launcher import Launcher, RemoteProcess
from rpcfast._processes.output import Lines


def said(*message):
    return host_protocol.encode(host_protocol.TO_DRIVER, *message)


def life_of_a_worker(text):
    return [
        said("hello", host_protocol.versions(), 4),
        said("probed", ["", "refused"]),
        said("started", 0, 77),
        said("output", 0, "stdout", base64.b64encode(text).decode()),
        said("alive"),
        said("stopped", 0),
        said("exited", 0, 3),
    ]


def hear(data, chance):
    """A launcher, its worker and that one's output, once the data has come in random pieces."""
    launcher = Launcher(SimpleNamespace(after=lambda *_: None), "far", [])
    process = launcher._processes[0] = RemoteProcess(launcher, 0, 1, id)
    output, sink = bytearray(), Lines(launcher._take)
    process.streams["stdout"] = output.extend
    while data:
        size = chance.choice([1, 2, 30, 1000])
        sink(data[:size])
        data = data[size:]
    sink(b"")
    return launcher, process, output


def test_messages_are_found_among_any_other_text(long, capsys):
    chance = random.Random(0)
    for _ in range(30_000 if long else 300):
        text, end = chance.randbytes(40) + said("exited", 0, 1), chance.choice([b"\n", b"\r\n"])
        echo = host_protocol.encode(host_protocol.TO_HOST, "start", 0, "the secret")
        lines = [chance.randbytes(chance.choice([0, 50])) + each for each in life_of_a_worker(text)]
        lines.insert(chance.randrange(len(lines)), echo)
        launcher, process, output = hear(b"".join(lines).replace(b"\n", end), chance)
        assert (launcher.failure, launcher.cores, launcher.probed) == ("", 4, ["", "refused"])
        assert (process.pid, process.status, output) == (77, 3, text)
    shown = capsys.readouterr().err
    assert "the secret" not in shown and "\x1b" not in shown


@pytest.mark.parametrize("intruder", [b"warning\n", b"\xff", b'"', b",1", b"]", b"x"])
def test_a_damaged_message_is_read_or_ends_the_launcher(intruder, long):
    chance, refused = random.Random(1), 0
    whole = b"".join(life_of_a_worker(b"some text"))
    for _ in range(30_000 if long else 200):
        at = chance.randrange(len(whole))
        damaged = whole[:at] + intruder + whole[at + chance.choice([0, 0, 1, 5]) :]
        launcher = hear(damaged, chance)[0]
        assert launcher.failure.isprintable()
        refused += "garbled" in launcher.failure
    assert refused > 20
