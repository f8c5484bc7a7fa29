"""Groups that span several hosts, each a network namespace of the test's own."""

import json
import signal
import sys

import pytest
from groups import Member, everyone, form
from hosts import network, require, run
from support import eventually

URL = "tcp://10.77.0.1:7000"


@pytest.fixture
def hosts():
    with network(3) as made:
        yield made


@pytest.fixture
def members(launch, hosts):
    return [Member(launch, *hosts.on(host)) for host in range(3)]


def all_reach_all(members):
    for caller in members:
        for rank, callee in enumerate(members):
            caller.reaches(rank, callee)


@pytest.mark.parametrize("url", [URL, "tcp://[fd77::1]:7000", "file://group"])
def test_calls_and_rrefs(members, url):
    all_reach_all(form(members, url))
    passed = "rpc.rpc_sync(2, rpc.RRef.to_here, (rpc.remote(1, bytes, (3 << 20,)),))"
    assert members[0](f"len({passed})") == 3 << 20
    everyone(members, "rpc.shutdown()")


def test_tensors(members):
    pytest.importorskip("torch")
    everyone(members[1:], "import torch ;; 0")
    form(members, URL)
    assert members[1]("x = torch.rand(999, 999) ;; rpc.rpc_sync(2, torch.neg, (x.T,)).equal(-x.T)")


def test_a_host_name_that_is_loopback_at_home(launch, hosts, tmp_path):
    require("unshare")
    members = []
    for rank, host in enumerate([0, 0, 1, 2]):
        table = tmp_path / f"hosts{rank}"
        table.write_text(f"{'10.77.0.1' if host else '127.0.1.1'} head\n")
        mounted = "unshare", "-m", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', table
        pod = {"JOB_COMPLETION_INDEX": rank, "WORLD_SIZE": 4, "MASTER_ADDR": "head"}
        members.append(Member(launch, *hosts.on(host), *mounted, env=pod))
    everyone(members[::-1], "rpc.init_rpc()")
    all_reach_all(members)


def test_a_firewall_and_a_forwarded_port(hosts, members):
    hosts.filter(
        1,
        """table ip t {
            chain forwarded { type nat hook prerouting priority -100
                tcp dport 9000 redirect to 8000; }
            chain wall { type filter hook input priority 0; policy drop;
                ct state established accept; ct status dnat accept; }
        }""",
    )
    members[0].join(URL, "w0", 0, 3)
    members[1].join(URL, "w1", 1, 3, port_range="8000-8000", advertise_address="10.77.0.2:9000")
    members[2].join(URL, "w2", 2, 3, bind_address="eth0", port_range=(8100, 8110))
    for member in members:
        member.result()
    all_reach_all(members)
    assert members[2]("listening()") == [("10.77.0.3", 8100)]


@pytest.mark.parametrize(("url", "elastic"), [(URL, False), (URL, True), ("file://group", True)])
def test_the_first_worker_restarts_on_its_host(launch, hosts, members, url, elastic):
    form(members, url, elastic)[0].kill()
    members[1].sees("w1", "w2")
    members[1].keeps_the_address()
    members[0] = Member(launch, *hosts.on(0))
    members[0].join(url, "w0", *(() if elastic else (0, 3))).result()
    members[2].kill()
    members[1].sees("w0", "w1")
    members[2] = Member(launch, *hosts.on(2))
    members[2].join(url, "w2", *(() if elastic else (2, 3))).result()
    all_reach_all(members)


def test_a_worker_command_waits_for_a_group_that_starts_with_env(launch, hosts):
    command = "-m", "rpcfast", "worker", "--join", "10.77.0.1:29500", "--name", "early"
    worker = launch.command(*hosts.on(1), sys.executable, *command)
    eventually(lambda: run(*hosts.on(1), "ss", "-Hltn"))
    driver = Member(launch, *hosts.on(0), env={"MASTER_ADDR": "10.77.0.1"})
    driver("rpc.init_rpc('driver')")
    worker.expect("early is serving")
    driver.reaches("early", worker)


@pytest.mark.parametrize("first_to_notice", [0, 2])
def test_a_worker_that_can_no_longer_receive_takes_nobody_with_it(hosts, members, first_to_notice):
    for rank, member in enumerate(members):
        member.join(URL, f"w{rank}", rank, 3, heartbeat_timeout=2 if rank == first_to_notice else 3)
    for member in members:
        member.result()
    all_reach_all(members)
    hosts.filter(2, "table inet t { chain c { type filter hook input priority 0; policy drop; }; }")
    assert "WorkerLost" in members[1].begin("rpc.rpc_sync('w2', os.getpid)").error()
    members[0].sees("w0", "w1")
    members[2].sees("w2")
    hosts.filter(2, "flush ruleset")
    members[0].reaches("w1", members[1])
    everyone(members, "rpc.shutdown()")


def test_a_peer_that_a_witness_reaches_is_not_lost_at_the_timeout(hosts, members):
    form(members, URL, heartbeat_timeout=2)
    members[1]("worker = rpc._worker.lifecycle.current_worker() ;; 0")
    wall = "type filter hook input priority 0; ip saddr 10.77.0.2 drop;"
    hosts.filter(2, f"table ip t {{ chain c {{ {wall} }}; }}")
    outage = "max(worker._control.ask(worker.transport.outages).values(), default=0)"
    eventually(lambda: members[1](outage) > 2.5)
    hosts.filter(2, "flush ruleset")
    all_reach_all(members)


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_capture_shows_plaintext_only_without_encryption(launch, hosts, members, encrypt):
    require("tcpdump")
    capture = launch.command(*hosts.on(1), "tcpdump", "-nlA", "--immediate-mode", "-i", "eth0")
    capture.expect("listening on")
    form(members, URL, encrypt=encrypt, secret="open-sesame")
    assert members[0]("rpc.rpc_sync(1, str.upper, ('plain-words',))") == "PLAIN-WORDS"
    datagram = "socket.socket(type=socket.SOCK_DGRAM).sendto(b'the-end', ('10.77.0.2', 9))"
    members[0](f"import socket ;; {datagram}")
    capture.expect("the-end")
    capture.signal(signal.SIGTERM)
    seen = capture.finish().lower()
    assert "10.77.0.1.7000" in seen
    assert ("plain-words" in seen) != encrypt
    assert "open-sesame" not in seen


def test_one_trace_across_hosts_whose_clocks_differ(launch, hosts, tmp_path):
    require("unshare")
    if launch.command("unshare", "--time", "true").popen.wait():
        pytest.skip("time namespaces are not permitted")
    skewed = [("unshare", "--time", "--fork", f"--monotonic={host * 1000}") for host in range(3)]
    members = form([Member(launch, *hosts.on(host), *skewed[host]) for host in range(3)], URL)
    everyone(members, "import time ;; from rpcfast.profiler import profile, record_function ;; 0")
    members[0]("nap = lambda: record_function('nap')(time.sleep)(0.02) ;; 0")
    spans = members[0](
        "with profile() as p: rpc.rpc_sync(1, rpc.rpc_sync, (2, nap)) ;; "
        "[(e.node_id, e.time_range.start, e.time_range.end) for e in p.events()]"
    )
    assert {node for node, _, _ in spans} == {0, 1, 2}
    assert all(spans[0][1] <= start <= end <= spans[0][2] for _, start, end in spans)

    members[0].begin("while True: rpc.rpc_sync(1, rpc.rpc_sync, (2, nap)) ;; 0")
    command = "-m", "rpcfast", "profile", "--join", URL, "--seconds", 0.5

    def trace_with_every_worker():
        launch.command(*hosts.on(2), sys.executable, *command).finish()
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        timed = [event for event in events if "ts" in event and event["ph"] != "M"]
        return len({event["pid"] for event in timed}) == 3 and timed

    timed = eventually(trace_with_every_worker)
    assert max(event["ts"] for event in timed) - min(event["ts"] for event in timed) < 60e6
