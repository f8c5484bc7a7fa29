"""Asks workers by system calls, which are answered even while all of their handlers are busy."""

from collections.abc import Callable, Iterable
from typing import Any

from rpcfast._rpc.agent import current_agent
from rpcfast._runtime.future import Future
from rpcfast.errors import RpcError, WorkerLost


def system_call(uid: int, timeout: float, function: Callable[..., Any], *args: Any) -> Future[Any]:
    agent = current_agent()
    try:
        if (peer := agent.peers.get(uid)) is None:
            raise WorkerLost("It was lost.")
        return agent.caller.call(peer, None, function, args, None, timeout)
    except RpcError as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed


def ask_all(
    uids: Iterable[int], timeout: float, function: Callable[..., Any], *args: Any
) -> tuple[dict[int, Any], dict[int, BaseException]]:
    asked = {uid: system_call(uid, timeout, function, *args) for uid in uids}
    errors = {uid: error for uid, call in asked.items() if (error := call.exception())}
    return {uid: call.value() for uid, call in asked.items() if uid not in errors}, errors
