"""What a Cluster's driver and its supervisor on a host say through the launcher's standard streams.

A message is one line: a marker, and a list in JSON. Any other text is the launcher's own, such as a
login's banner. `hello` must keep its form, since it is how different versions tell each other.

| From the driver                          | From the host                                  |
|------------------------------------------|------------------------------------------------|
|                                          | hello(versions, cores)                         |
| probe(addresses, port, token)            | probed(for each address, "" or why it failed)  |
| watch(address, port, seconds)            | alive(), again and again                       |
| start(number, pickled `Start`)           | started(number, pid)                           |
| signal(number, signal)                   | output(number, stream, bytes), stopped(number) |
| close()                                  | exited(number, status)                         |
"""

import json
from importlib import metadata
from typing import Any, NamedTuple

from rpcfast._cluster.group import PYTHON
from rpcfast._cluster.membership import PROTOCOL
from rpcfast._config.options import Options
from rpcfast._processes.spawn import Parent

TO_HOST, TO_DRIVER = b"rpcfast>> ", b"rpcfast<< "
BEATS = 6  # signs of life in the time after which silence counts as a loss


class Start(NamedTuple):
    rank: int
    index: int  # type: ignore[assignment]  # among the workers on its host
    neighbours: int  # how many share that host's cores
    world_size: int
    options: Options
    parent: Parent
    folder: str
    variables: dict[str, str]


def encode(marker: bytes, *message: object) -> bytes:
    return marker + json.dumps(message).encode() + b"\n"


def decode(text: bytes) -> list[Any]:
    """`text` is what follows the marker."""
    return list(json.loads(text))


def versions() -> dict[str, str]:
    """What must be the same on all hosts. A checkout that is not installed has no release."""
    found = {"Python": PYTHON, "rpcfast's protocol": str(PROTOCOL)}
    try:
        return {"rpcfast": metadata.version("rpcfast"), **found}
    except metadata.PackageNotFoundError:
        return found
