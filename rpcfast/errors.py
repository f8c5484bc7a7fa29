"""The errors that the library raises. Errors from user code keep their own class."""

__all__ = [
    "CallCancelled",
    "CallTimeout",
    "MessageTooLarge",
    "Overloaded",
    "RemoteError",
    "RpcError",
    "ServiceEnded",
    "StartupError",
    "WorkerLost",
]


class RpcError(RuntimeError):
    """The base of every error of the library."""


class CallTimeout(RpcError, TimeoutError):
    """A call or a wait reached its time limit. The call may still have run."""


class WorkerLost(RpcError, ConnectionError):
    """The other worker died, froze, was cut off or left. The call may still have run.

    `worker` is that worker's name, or None if it is not known.
    """

    worker: str | None = None

    def __init__(self, *args: object, worker: str | None = None) -> None:
        super().__init__(*args)
        self.worker = worker


class CallCancelled(RpcError):
    """The work was cancelled before it started, or was interrupted."""


class MessageTooLarge(RpcError):
    """A message was larger than `Options.max_message_bytes` and was not sent."""


class Overloaded(RpcError):
    """Too many calls were waiting already, so this one was refused. It has not run."""


class ServiceEnded(RpcError):
    """The service has been stopped, or is lost and has no restart left."""


class RemoteError(RpcError):
    """Stands in for an error that could not travel, and keeps its class name and text."""


class StartupError(RpcError):
    """This process could not form or join a group."""


# Users catch these by their bases. They are here so that their pickles name a public module.


class StartupTimeout(StartupError, TimeoutError):
    """The group was not complete at the deadline."""


class NoGroup(StartupError, ConnectionError):
    """No complete group is at the address."""


class ServiceLost(ServiceEnded, WorkerLost):
    """The service's last worker was lost, and it has no restart left."""


class InvalidName(RpcError, ValueError):
    """A worker's name is not valid. Programs written for torch expect a RuntimeError here."""
