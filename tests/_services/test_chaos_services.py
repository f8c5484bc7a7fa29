"""A ticket counter among five hosts, under kills, freezes and splits. `--long` goes on for minutes.

Every worker keeps asking for tickets, those that are cut off too. The counter keeps its state in
memory, and starts from a log. Only the call that was running at a freeze may reach the log late.
"""

import random
import signal
import sys
from collections import Counter

import hosts
import pytest
from support import eventually

pytestmark = [pytest.mark.timeout(1800), pytest.mark.logs_errors("declared this worker")]
SIZE = 5
WORKER = """
    import contextlib, os, sys, time
    import rpcfast as rpc

    def append(*words):
        with open("log", "a") as log:
            log.write(" ".join(map(str, words)) + "\\n")

    @rpc.functions.one_at_a_time
    class Tickets:
        def __init__(self):
            append("built", os.getpid(), 0)
            with open("log") as log:
                self.last = max(int(line.split()[2]) for line in log if line.endswith("\\n"))

        def take(self):
            self.last += 1
            append("ticket", os.getpid(), self.last)

    if __name__ == "__main__":
        url = "tcp://10.77.0.1:7000"
        options = rpc.Options(init_method=url, transport="tcp", heartbeat_timeout=1.5)
        rpc.init_rpc(sys.argv[1], rpc_backend_options=options)
        print("joined")
        if sys.argv[1] == "first":
            sys.stdin.readline()
            rpc.start_service("tickets", Tickets, restarts=1000)
        tickets = rpc.lookup("tickets", timeout=0)
        while True:
            time.sleep(0.05)
            with contextlib.suppress(rpc.RpcError):
                tickets.rpc_async(timeout=2).take().add_done_callback(lambda call: call.exception())
"""


class Chaos:
    """Host 0 keeps the group's address, so it is the one that suffers no fault."""

    def __init__(self, launch, network):
        self.launch, self.network, self.script = launch, network, launch.write(WORKER)
        self.log = launch.folder / "log"
        self.log.touch()
        self.workers, self.frozen = {}, set()

    def start(self, names):
        for host, name in names.items():
            command = *self.network.on(host), sys.executable, self.script, name
            self.workers[host] = self.launch.command(*command)
        for host in names:
            self.workers[host].expect("joined", 60)

    def lines(self):
        lines = self.log.read_text().split("\n")[:-1]
        return [(kind, int(pid), int(number)) for kind, pid, number in map(str.split, lines)]

    def wait_for_tickets(self, count, not_from=()):
        """Returns the host that issued the last of them."""
        seen, host_of = len(self.lines()), {each.pid: host for host, each in self.workers.items()}

        def issuers():
            found = [host_of.get(pid) for kind, pid, _ in self.lines()[seen:] if kind == "ticket"]
            found = [host for host in found if host is not None and host not in not_from]
            return found[count - 1 :]

        return eventually(issuers, 60)[-1]

    def block(self, deaf, silenced):
        sources = ", ".join(f"10.77.0.{host + 1}" for host in silenced)
        rule = f"type filter hook input priority 0; ip saddr {{ {sources} }} drop;"
        for host in deaf:
            self.network.filter(host, f"table inet cut {{ chain input {{ {rule} }}; }}")

    def strike(self, fault, victims):
        """The victims get the chance to go on with their old state, and are then killed."""
        others = self.workers.keys() - victims
        if fault == "split":
            self.block(others, victims)
        if fault in ("split", "deafen"):
            self.block(victims, others)
        for host in victims if fault in ("kill", "freeze") else ():
            self.workers[host].signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            self.frozen |= {self.workers[host].pid} if fault == "freeze" else set()
        self.wait_for_tickets(5, not_from=victims)
        for host in self.workers if fault in ("split", "deafen") else ():
            self.network.filter(host, "flush ruleset")
        for host in victims:
            self.workers[host].signal(signal.SIGCONT)
        self.wait_for_tickets(20, not_from=victims)
        for host in victims:
            self.workers.pop(host).signal(signal.SIGKILL)


def test_no_ticket_is_issued_twice(launch, long):
    chance = random.Random(0)
    faults = ["split", "freeze", "kill"]
    faults += chance.choices([*faults, "deafen"], k=40 if long else 0)
    hosts.require("nft")
    with hosts.network(SIZE) as network:
        chaos = Chaos(launch, network)
        chaos.start({0: "first"})
        chaos.start({host: f"w{host}" for host in range(1, SIZE)})
        chaos.workers[0].tell()
        for number, fault in enumerate(faults):
            if number >= 3:
                chaos.start({h: f"w{h}-{number}" for h in range(SIZE) if h not in chaos.workers})
            owner = chaos.wait_for_tickets(20 if number >= 3 else 1)
            second = chance.choice([host for host in chaos.workers if host])
            chaos.strike(fault, {owner, second} if number >= 3 and number % 2 else {owner})

    newest, tickets, late = None, [], Counter()
    for kind, pid, number in chaos.lines():
        if kind == "built":
            newest = pid
        elif pid == newest:
            tickets.append(number)
        else:
            late[pid] += 1
    assert tickets == sorted(set(tickets))
    assert late.keys() <= chaos.frozen
    assert set(late.values()) <= {1}
