"""Containers, shared hosts and unusual builds of libzmq."""

import os
import socket
import sys
import tempfile

import pytest
import zmq
from groups import Member, form, local_url
from hosts import network, run

import rpcfast as rpc
from rpcfast._transport import addresses, socket_folder
from rpcfast._transport.socket_folder import SocketFolder


@pytest.mark.parametrize(
    "fault",
    [
        "tempfile.tempdir = None ;; tempfile._candidate_tempdir_list = lambda: ['/dev/null']",
        "tempfile.tempdir = '/dev/null'",
    ],
    ids=["none_is_found", "it_has_gone"],
)
def test_with_no_writable_temporary_folder_workers_use_tcp(launch, fault):
    confined, other = Member(launch), Member(launch)
    confined(f"import tempfile ;; {fault} ;; 0")
    form([confined, other], local_url())
    confined.reaches("w1", other)
    assert other("rpc.rpc_sync('w0', bytearray, (1 << 22,)) == bytes(1 << 22)")


def test_only_this_machines_abandoned_sockets_are_swept(monkeypatch):
    def folder_on(machine, locked):
        monkeypatch.setattr(addresses, "machine_id", lambda: machine)
        folder = SocketFolder()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(folder.socket_path)
        if not locked:
            folder.let_go()
        return folder

    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        monkeypatch.setattr(tempfile, "tempdir", shared)
        elsewhere = folder_on("there", locked=False)  # as a live one looks through NFS
        live, killed = folder_on("here", locked=True), folder_on("here", locked=False)
        socket_folder.sweep()
        kept = [os.path.exists(each.socket_path) for each in (elsewhere, live, killed)]
        live.remove()
    assert kept == [True, True, False]


def test_binding_to_any_address_does_not_make_it_local():
    program = """if True:
        import pathlib, sys
        from rpcfast._transport.addresses import is_local
        for family in "ipv4", "ipv6":
            pathlib.Path(f"/proc/sys/net/{family}/ip_nonlocal_bind").write_text("1")
        print(*filter(is_local, sys.argv[1:]))
    """
    own = ["127.0.0.2", "::1", "10.77.0.1", "10.77.0.9", "fd77::1"]
    others = ["10.77.0.2", "fd77::2", "192.0.2.1"]
    with network(1) as hosts:  # the setting belongs to this namespace alone
        run(*hosts.on(0), "ip", "addr", "add", "10.77.0.9/24", "dev", "eth0")
        assert run(*hosts.on(0), sys.executable, "-c", program, *own, *others).split() == own


def test_a_libzmq_without_curve_is_named(monkeypatch):
    monkeypatch.setattr(zmq, "has", lambda feature: feature != "curve")
    with pytest.raises(rpc.StartupError, match="built without CURVE"):
        rpc.init_rpc("only", None, 0, 1, rpc.Options(init_method=local_url()))
