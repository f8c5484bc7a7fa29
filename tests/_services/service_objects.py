"""Objects and factories for the tests of services. It imports little, so workers start quickly."""

import asyncio
import os
import signal
import threading
import time
import weakref
from pathlib import Path

import psutil
from support import wait_for_file

import rpcfast as rpc
from rpcfast._services.owner import current_owner

_building = threading.Lock()


class Counter:
    def __init__(self, start=0):
        self.value = start

    def add(self, amount=1):
        self.value += amount
        return self.value

    def add_and_raise(self, error):
        self.add()
        raise error

    def count(self, limit):
        yield from range(self.value, self.value + limit)

    async def sleep(self, announce):
        Path(announce).touch()
        await asyncio.sleep(600)

    @rpc.functions.batched(max_size=100, max_wait=600)
    def slow_batch(self, items):
        return items

    def on_release(self, path):
        weakref.finalize(self, Path(path).touch)

    def pid(self):
        return os.getpid()

    def hold(self, path, announce=None):
        return wait_for_file(path, announce)


@rpc.functions.one_at_a_time
class Diary(Counter):
    def __init__(self, gate=None, log=os.devnull):
        super().__init__()
        wait_for_file(gate)
        self.entries, self.log, self.thread = [], log, threading.get_ident()

    def write(self, entry):
        assert threading.get_ident() == self.thread
        self.entries.append(entry)
        with open(self.log, "a") as file:
            print(entry, file=file)
        return list(self.entries)


def fail(error):
    raise error


def counter_unless(path):
    if os.path.exists(path):
        raise OSError("the checkpoint is damaged")
    return Counter()


def counter_except_on(worker):
    if rpc.get_worker_info().name == worker:
        raise OSError(f"not on {worker}")
    return Counter(100)


def counter_of_process(pid):
    """It starts at 1 if that process exists."""
    return Counter(int(psutil.pid_exists(pid)))


def interrupting(pid, gate):
    os.kill(pid, signal.SIGINT)
    wait_for_file(gate)
    return Counter(100)


def alone():
    assert _building.acquire(blocking=False), "two factories ran at once"
    time.sleep(0.05)
    _building.release()


def after(name, announce):
    Path(announce).touch()
    return Counter(add_by_name(name))


def add_by_name(name):
    return rpc.lookup(name).rpc_sync().add()


def add_by_handle(service):
    return service.rpc_sync().add()


def queued():
    (replica,) = current_owner().describe()
    return replica["queued"]


def fill_one_replica(service, gate):
    """Leave one call running and one waiting there, of which other callers know nothing."""
    route = service._route()
    both, route.endpoints = route.endpoints, route.endpoints[:1]
    for _ in range(2):
        service.rpc_async().hold(gate)
    rpc.rpc_sync(both[0].peer.name, int)
    route.endpoints = both
