"""Real workers under load, with no call timeouts, while others are killed, frozen and cut off."""

import json
import random
import signal
from collections import Counter

import pytest
from proxy import Proxy
from support import TESTS, eventually, free_port

SIZE = 6


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(40 if metafunc.config.getoption("--long") else 2))


@pytest.fixture
def proxies():
    made = []
    yield made
    for proxy in made:
        proxy.close()


def test_each_call_ends_once_and_nothing_leaks(launch, proxies, tmp_path, seed):
    chance, journal, workers = random.Random(seed), tmp_path / "journal", []
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": SIZE}
    for rank in range(SIZE):
        port = free_port()
        proxies.append(Proxy(port))
        own = {
            "RANK": rank,
            "RPCFAST_PORT_RANGE": port,
            "RPCFAST_ADVERTISE_ADDRESS": f"127.0.0.1:{proxies[-1].port}",
        }
        env = {**group, **own, "SEED": seed, "JOURNAL": journal}
        workers.append(launch.script(TESTS / "project" / "chaos_worker.py", env=env))
    for worker in workers:
        worker.expect("loaded")

    killed, frozen, cut = chance.sample(range(SIZE), 3)
    faults = [
        lambda: workers[killed].signal(signal.SIGKILL),
        lambda: workers[frozen].signal(signal.SIGSTOP),
        lambda: proxies[cut].cut(),
    ]
    for fault in chance.sample(faults, 3):
        fault()
    awake = [workers[rank] for rank in range(SIZE) if rank not in (killed, frozen)]
    for worker in awake:
        worker.tell()
    for worker in awake:
        assert int(worker.expect("answered").split()[-1]) > 0
    workers[frozen].signal(signal.SIGCONT)
    workers[frozen].tell()
    workers[frozen].expect("answered")

    def agreed():
        views = {}
        for rank in set(range(SIZE)) - {killed}:
            workers[rank].tell("view")
            views[rank] = json.loads(workers[rank].expect("view [").partition("view")[2])
        same = all(views.get(other) == view for view in views.values() for other in view)
        return same and max(views.values(), key=len)

    # A cut costs the group one of its two ends, or at worst both.
    assert len(eventually(agreed)) >= SIZE - 4
    for worker in *awake, workers[frozen]:
        worker.tell()
    for worker in *awake, workers[frozen]:
        output = worker.finish()
        assert "clean" in output
        assert "Internal error" not in output
    runs = Counter(journal.read_text().split())
    assert len(runs) > 50
    assert max(runs.values()) == 1
