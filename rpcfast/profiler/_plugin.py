"""Plugs observation into a worker, and sends decorated functions of `__main__` like plain ones.

Such a function goes by name if the receiver has the same definition, so that it sees the
receiver's globals, and otherwise by value. Until the receiver says that it has it, both are sent.
"""

import io
import pickle
import sys
from typing import Any

import cloudpickle

from rpcfast._core import Observed
from rpcfast._rpc.agent import PROFILE, Agent, Reducer, current_agent
from rpcfast._rpc.packing import Payload
from rpcfast._serialize import definitions
from rpcfast.errors import RpcError
from rpcfast.profiler._interceptors import ProfilePlugin
from rpcfast.profiler._sinks import set_identity


def profile_plugin(agent: Agent) -> ProfilePlugin:
    set_identity(agent.own.rank, agent.own.name)
    agent.reducer_finders.append(_find_reducer)
    return ProfilePlugin(PROFILE, agent.own.name)


def _find_reducer(cls: type) -> Reducer | None:
    return _reduce_decorated if cls is Observed else None


def _is_named_in_main(value: Any) -> bool:
    return (
        type(value) is Observed
        and getattr(value, "__module__", None) in definitions.MAIN_MODULES
        and definitions.find(sys.modules["__main__"], getattr(value, "__qualname__", "")) is value
    )


class _ByValue(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if _is_named_in_main(value):
            return value._reduce_by_value()
        return super().reducer_override(value)


def _reduce_decorated(value: Any, payload: Payload) -> Any:
    if not _is_named_in_main(value):
        return value.__reduce__()
    known, digest = payload.peer.known_definitions, definitions.digest(value)
    if payload.peers is None and (known is None or digest in known):
        return definitions.load, ("__main__", value.__qualname__)
    copy: bytes | str
    try:
        with io.BytesIO() as file:
            _ByValue(file).dump(value)
            copy = file.getvalue()
    except Exception as error:
        copy = f"{type(error).__name__}: {error}"  # it matters only if the receiver lacks it
    return _own_or_copy, (value.__qualname__, digest, copy, current_agent().own.uid)


def _own_or_copy(path: str, digest: int, copy: bytes | str, sender: int) -> Any:
    own = definitions.find(sys.modules["__main__"], path)
    if _is_named_in_main(own) and definitions.digest(own) == digest:
        agent = current_agent()
        agent.caller.notify(agent.peers[sender], PROFILE, digest)
        return own
    if isinstance(copy, str):
        raise RpcError(
            f"This worker lacks __main__.{path}, and it could not be sent by value ({copy}). "
            "Define it on both workers, or in a module that both can import."
        )
    return pickle.loads(copy)
