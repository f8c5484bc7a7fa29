import contextlib
import os
import re
import socket
import sys

import psutil
from groups import local_url
from support import echo, eventually

import rpcfast as rpc
from rpcfast import monitor


def break_connections_to(pid):
    """Of this process's own sockets, those whose other end is that process's."""
    theirs = {each.laddr for each in psutil.Process(pid).net_connections("tcp")}
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr in theirs:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(each.fd)) as copy:
                copy.shutdown(socket.SHUT_RDWR)


def test_status_counts_reconnections(cluster, launch):
    url = local_url()
    cluster(1, init_method=url, secret=os.environ["RPCFAST_SECRET"], transport="tcp")
    break_connections_to(rpc.rpc_sync(1, os.getpid))
    assert rpc.rpc_sync(1, echo, (1,)) == 1
    eventually(lambda: rpc.debug_info()["reconnections"])
    table = launch.command(sys.executable, "-m", "rpcfast", "status", "--join", url)
    assert monitor.status(url)["workers"][0]["reconnections"] >= 1
    assert re.search(r"reconnections\n.*\nworker0 .* [1-9]\d*\n", table.finish())
