"""Real workers under load, with no call timeouts, while others are killed, frozen and cut off."""

import contextlib
import json
import random
import signal
import sys
import time
from collections import Counter

import pytest
from hosts import network, require
from proxy import Proxy
from support import TESTS, eventually, free_port

pytestmark = pytest.mark.timeout(300)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(20 if metafunc.config.getoption("--long") else 1))


class Workers:
    def __init__(self, launch, seed, size):
        self.launch, self.size, self.all = launch, size, []
        self.chance, self.journal = random.Random(seed), launch.folder / "journal"
        self.env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": size}
        self.env |= {"SEED": seed, "JOURNAL": self.journal}

    def add(self, *prefix, **env):
        command = *prefix, sys.executable, TESTS / "project" / "chaos_worker.py"
        self.all.append(self.launch.command(*command, env=self.env | env | {"RANK": len(self.all)}))
        if len(self.all) == self.size:
            for worker in self.all:
                worker.expect("loaded")

    def add_behind_relays(self, stack, timeout):
        relays = []
        for _ in range(self.size):
            port = free_port()
            relays.append(stack.enter_context(contextlib.closing(Proxy(port))))
            self.add(
                RPCFAST_TRANSPORT="tcp",
                RPCFAST_PORT_RANGE=port,
                RPCFAST_ADVERTISE_ADDRESS=f"127.0.0.1:{relays[-1].port}",
                RPCFAST_HEARTBEAT_TIMEOUT=timeout,
            )
        return relays

    def reconnections(self):
        """Returns once each worker has reached every other."""
        for worker in self.all:
            worker.tell("progress")
        return sum(int(each.expect("reconnections ", 60).split()[-1]) for each in self.all)

    def finish(self, killed=None, frozen=None):
        """Returns the ranks of those that stayed together."""
        living = {rank: worker for rank, worker in enumerate(self.all) if rank != killed}
        awake = [worker for rank, worker in living.items() if rank != frozen]
        for worker in awake:
            worker.tell()
        for worker in awake:
            assert int(worker.expect("answered", 60).split()[-1]) > 0
        if frozen is not None:
            living[frozen].signal(signal.SIGCONT)
            living[frozen].tell()
            living[frozen].expect("answered")

        def agreed():
            views = {}
            for rank, worker in living.items():
                worker.tell("view")
                views[rank] = json.loads(worker.expect("view [").partition("view")[2])
            same = all(views.get(other) == view for view in views.values() for other in view)
            return same and max(views.values(), key=len)

        together = eventually(agreed)
        for worker in living.values():
            worker.tell()
        for worker in living.values():
            assert "clean" in worker.finish()
        runs = Counter(self.journal.read_text().split())
        assert len(runs) > 50
        assert max(runs.values()) == 1
        return together


@pytest.mark.logs_errors("has declared this worker")
@pytest.mark.parametrize("path", ["neighbours", "relays"])
def test_each_call_ends_once_and_nothing_leaks(launch, seed, path):
    workers = Workers(launch, seed, 5)
    killed, frozen, cut = workers.chance.sample(range(workers.size), 3)
    with contextlib.ExitStack() as stack:
        faults = [
            lambda: workers.all[killed].signal(signal.SIGKILL),
            lambda: workers.all[frozen].signal(signal.SIGSTOP),
        ]
        if path == "relays":
            faults.append(workers.add_behind_relays(stack, 4)[cut].cut)
        while len(workers.all) < workers.size:
            workers.add(RPCFAST_HEARTBEAT_TIMEOUT=4)
        for fault in workers.chance.sample(faults, len(faults)):
            fault()
        assert {*workers.finish(killed, frozen)} | {frozen} == {*range(workers.size)} - {killed}


def test_resets_stalls_and_outages_cost_no_worker(launch, seed):
    workers = Workers(launch, seed, 4)
    chance = workers.chance
    with contextlib.ExitStack() as stack:
        relays = workers.add_behind_relays(stack, 10)
        for _ in range(4):
            for relay in chance.sample(relays, chance.randint(1, 4)):
                relay.cut() if chance.random() < 0.5 else chance.choice(relay.connections).cut()
                time.sleep(chance.random() / 10)  # so that some strike during a repair
            with chance.choice(relays).outage():
                time.sleep(chance.random() / 2)
        workers.reconnections()
        chance.choice(chance.choice(relays).connections[-6:]).is_stalled = True
        assert workers.reconnections() > 0
        assert workers.finish() == [0, 1, 2, 3]


RESET = "tcp flags & (syn | rst) == 0 reject with tcp reset"


def test_resets_and_outages_between_hosts_cost_no_worker(launch, seed):
    require("nft")
    workers = Workers(launch, seed, 3)
    with network(3) as hosts:
        for host in range(3):
            workers.add(*hosts.on(host), MASTER_ADDR="10.77.0.1", RPCFAST_HEARTBEAT_TIMEOUT=10)
        for rule, seconds in workers.chance.sample([(RESET, 0.2), (RESET, 0.5), ("drop", 3.5)], 3):
            host = workers.chance.randrange(3)
            chain = f"type filter hook input priority 0; iifname eth0 {rule};"
            hosts.filter(host, f"table inet t {{ chain c {{ {chain} }}; }}")
            time.sleep(seconds)
            hosts.filter(host, "flush ruleset")
            reconnections = workers.reconnections()
        assert reconnections > 0
        assert workers.finish() == [0, 1, 2]
