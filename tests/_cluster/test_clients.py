"""Processes that use a group through `connect`, without being its members."""

import multiprocessing.util
import os
import signal

import pytest
from groups import Member, everyone, form, local_url, names
from hosts import network
from support import eventually, free_port

import rpcfast as rpc
from rpcfast._worker import lifecycle

GROUP = "g = rpc._worker.lifecycle.current_worker().group"


def test_a_client_never_begins_a_group():
    with pytest.raises(rpc.StartupError, match="No group answers"):
        rpc.connect(local_url(), timeout=0.1)
    with pytest.raises(rpc.RpcError):
        rpc.get_worker_info()


@pytest.mark.parametrize("elastic", [False, True])
def test_a_client_calls_and_is_no_member(launch, elastic):
    url = local_url()
    members = form([Member(launch), Member(launch)], url, elastic)
    everyone(members, "events = [] ;; rpc.subscribe(lambda *e: events.append(e)) and 0")
    with rpc.connect(url.removeprefix("tcp://")):
        assert names() == ["w0", "w1"] == members[1]("names()")
        own = rpc.get_worker_info().name
        assert rpc.rpc_sync("w1", rpc.rpc_sync, (own, os.getpid)) == os.getpid()
        words = rpc.remote("w1", list, ("ab",))
        assert words.to_here() == ["a", "b"]
        assert everyone(members, "sorted(rpc.all_gather(0))") == [["w0", "w1"]] * 2
        with pytest.raises(rpc.RpcError, match="no part in barriers"):
            rpc.barrier()
        with pytest.raises(rpc.RpcError, match="already initialized"):
            rpc.connect(url)
    eventually(lambda: members[1]("rpc.debug_info()['num_owner_rrefs']") == 0)
    assert everyone(members, "events") == [[], []]


def test_a_client_finds_a_group_that_began_with_env_and_outlives_it(launch):
    port = free_port()
    member = Member(launch, env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port})
    member.begin("rpc.init_rpc('w0', rank=0, world_size=1)")
    with rpc.connect(f"tcp://127.0.0.1:{port}"):
        member.result()
        assert rpc.rpc_sync("w0", os.getpid) == member.pid
        member("rpc.shutdown()")
        eventually(lambda: not names())
        with pytest.raises(rpc.WorkerLost, match="shut down"):
            rpc.rpc_sync("w0", os.getpid)


@pytest.mark.parametrize("elastic", [False, True])
def test_nothing_waits_for_a_suspended_client(launch, elastic):
    url, client, late = local_url(), Member(launch), Member(launch)
    first, second = form([Member(launch), Member(launch)], url, elastic, heartbeat_timeout=600)
    client(f"rpc.connect({url!r}) ;; rpc.rpc_sync('w1', int)")
    name = client("rpc.get_worker_info().name")
    client.process.signal(signal.SIGSTOP)
    second.kill()
    first.sees("w0")
    late.join(url, "w1", *(() if elastic else (1, 2))).result()
    late(f"call = rpc.rpc_async({name!r}, os.getpid) ;; 0")  # before the client has heard of it
    client.process.signal(signal.SIGCONT)
    assert late("call.wait(10)") == client.pid
    client.reaches("w1", late)
    client.process.signal(signal.SIGSTOP)
    everyone([first, late], "rpc.shutdown()")


def test_a_member_that_leaves_finishes_the_calls_of_a_client(launch):
    url = local_url()
    _, leaver = form([Member(launch), Member(launch)], url, elastic=True)
    with rpc.connect(url):
        call = rpc.rpc_async("w1", eval, ("__import__('time').sleep(1.2) or 7",))
        rpc.rpc_sync("w1", int)
        leaver("rpc.shutdown()")
        assert call.wait() == 7


def test_what_a_client_believes_binds_no_member(launch):
    url, client = local_url(), Member(launch)
    members = form([Member(launch), Member(launch)], url)
    client(
        f"rpc.connect({url!r}) ;; {GROUP} ;; uid = g._agent.find('w1').uid ;; "
        "g._agent.control.ask(g.membership.remove, uid, 'its laptop slept')"
    )
    client.reaches("w0", members[0])
    assert everyone(members, "names()") == [["w0", "w1"]] * 2


def test_a_loss_says_whether_it_is_certain(launch):
    url = local_url()
    watcher, leaver, killed, frozen = form([Member(launch) for _ in range(4)], url, elastic=True)
    watcher(
        f"{GROUP} ;; causes = [] ;; uid = g._agent.find('w3').uid ;; "
        "g.departure_listeners.append(lambda _, cause: causes.append(cause.value))"
    )
    leaver("rpc.shutdown()")
    killed.kill()
    watcher.sees("w0", "w3")
    frozen.process.signal(signal.SIGSTOP)
    for cause in "SUSPECTED", "SUSPECTED", "DEAD", "SUSPECTED":
        watcher(
            f"cause = rpc._cluster.membership.Cause.{cause} ;; "
            "g._agent.control.ask(g.membership.remove, uid, 'so it seems', cause)"
        )
    assert watcher("causes") == ["left", "dead", "suspected", "dead"]


def test_a_client_behind_a_firewall_is_told_what_to_open(launch):
    with network(2) as hosts:
        url = "tcp://10.77.0.1:7000"
        member, client = (Member(launch, *hosts.on(host)) for host in range(2))
        member.join(url, "w0").result()
        hosts.filter(
            1,
            """table ip t { chain wall { type filter hook input priority 0; policy drop;
                ct state established accept; tcp dport 8000 accept; }; }""",
        )
        assert "inbound TCP port" in client.begin(f"rpc.connect({url!r}, timeout=1)").error()
        client(f"os.environ['RPCFAST_PORT_RANGE'] = '8000' ;; rpc.connect({url!r}) ;; 0")
        client.reaches("w0", member)


def test_connecting_again_adds_no_exit_handler(launch):
    url, counts = local_url(), set()
    Member(launch).join(url, "w0").result()
    for _ in range(2):
        with rpc.connect(url):
            handlers = list(multiprocessing.util._finalizer_registry.values())
            counts.add(sum(each._callback is lifecycle._close_at_exit for each in handlers))
    assert counts == {1}
