"""Runs a monitor client's function on the rendezvous host: the other end of `monitor_client`."""

import pickle

from rpcfast._cluster.membership import PROTOCOL
from rpcfast._rpc.agent import Agent
from rpcfast._serialize import exceptions
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.rendezvous import RendezvousRequest


def serve_query(agent: Agent, request: RendezvousRequest, progress: str | None) -> None:
    """On the control thread. `progress` is given while the group is still forming."""
    if request.header.get("protocol") != PROTOCOL:
        reason = "the group speaks another protocol version; install the same rpcfast here"
        request.reply({"kind": "refused", "reason": reason})
    elif progress is not None:
        request.reply({"kind": "waiting", "reason": progress})
    else:
        agent.loop.spawn(_run, (agent.control, request))


def _run(control: ControlThread, request: RendezvousRequest) -> None:
    try:
        function, args = pickle.loads(request.payload)
        result = pickle.dumps(function(*args))
    except Exception as error:
        control.post(request.reply, {"kind": "raised", "report": exceptions.report(error)})
    else:
        control.post(request.reply, {"kind": "returned"}, result)
