"""File descriptors as values, and the passing of one to another process on this host."""

import os
import socket
import weakref

# Each has one id in all processes, so that a process that has it need not get it again.
by_id: weakref.WeakValueDictionary[bytes, "Descriptor"] = weakref.WeakValueDictionary()
_NAME_BYTES = 16


class Descriptor:
    """Owns an open file, and keeps alive the objects that the file is part of.

    With no `number` it stands for something else that only this host has, such as a semaphore.
    """

    size: int | None = None  # only for a file whose content another host may copy

    def __init__(self, number: int | None, id: bytes | None = None) -> None:
        self.number, self.id = number, id or os.urandom(_NAME_BYTES)
        self.keeps: object = None
        if number is not None:
            weakref.finalize(self, os.close, number).atexit = False
        by_id[self.id] = self

    def detach(self) -> int:
        """A duplicate for the caller to own. `multiprocessing`'s loaders call it by this name."""
        assert self.number is not None
        return os.dup(self.number)


class Receiver:
    """Takes one descriptor, from the process to which its `ticket` is given.

    Other users can see the socket's name, so the ticket also holds a password.
    """

    def __init__(self) -> None:
        self.ticket = os.urandom(2 * _NAME_BYTES)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(_address(self.ticket))

    def take(self) -> int:
        """Call it once the sender has said that it has sent."""
        while True:
            password, numbers, _, _ = socket.recv_fds(self._socket, _NAME_BYTES, 1)
            if password == self.ticket[_NAME_BYTES:]:
                if not numbers:
                    raise OSError("This process has no room for another file descriptor.")
                os.set_inheritable(numbers[0], False)
                return numbers[0]
            for number in numbers:
                os.close(number)

    def close(self) -> None:
        self._socket.close()


def send(number: int, ticket: bytes) -> None:
    """Give a duplicate of a descriptor to the `Receiver` that has this ticket."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
        sender.connect(_address(ticket))
        socket.send_fds(sender, [ticket[_NAME_BYTES:]], [number])


def _address(ticket: bytes) -> str:
    return f"\0rpcfast-{ticket[:_NAME_BYTES].hex()}"
