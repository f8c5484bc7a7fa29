"""The public identity of a worker."""

import re
from dataclasses import dataclass

from rpcfast.errors import InvalidName

FIRST_CLIENT_RANK = 1 << 30  # ranks from here up are those of clients, not of members
_NAME = re.compile(r"[A-Za-z0-9_:.-]{1,127}")


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A worker's name must be a str, not {name!r}")
    if not _NAME.fullmatch(name):
        raise InvalidName(
            f"A worker's name takes 1 to 127 letters, digits and the signs - _ : . but is {name!r}"
        )


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's name and its rank (`id`). A restarted worker has the same WorkerInfo."""

    name: str
    id: int

    def __post_init__(self) -> None:
        check_name(self.name)
