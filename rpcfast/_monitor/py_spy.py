"""Says how to see the stack of a worker that does not answer, and so cannot show it itself."""

from rpcfast._transport import addresses
from rpcfast.errors import CallTimeout


def advice_for(host: str, pid: int | str) -> str:
    return f"To see what holds its GIL, run on {host}: py-spy dump --pid {pid}"


def with_advice(error: CallTimeout) -> CallTimeout:
    """The worker at the rendezvous port is the one that knows the pids, so look for its own."""
    if not hasattr(error, "endpoint"):
        return error
    import psutil

    address, port = error.endpoint
    try:
        sockets = psutil.net_connections("tcp") if addresses.is_local(address) else []
    except psutil.AccessDenied:
        sockets = []
    listening = (each for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr)
    pid = next((each.pid for each in listening if each.laddr[1:] == (port,) and each.pid), None)
    advice = advice_for(address, pid or f"PID, with the pid that listens on port {port}")
    return CallTimeout(f"{error} {advice}")
