"""One worker of the chaos test. It makes random calls until told to stop, then reports."""

import asyncio
import contextlib
import gc
import itertools
import json
import os
import random
import sys
import threading
import weakref

from support import eventually

import rpcfast as rpc
from rpcfast.functions import batched
from rpcfast.futures import fork, wait_all

JOURNAL = os.open(os.environ["JOURNAL"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
SIZE = int(os.environ["WORLD_SIZE"])
POCKET = []


def say(line):
    os.write(1, f"\n{line}\n".encode())  # in one piece, between the log lines of other threads


def mark(ticket, padding=b""):
    os.write(JOURNAL, f"{ticket}\n".encode())
    return ticket, len(padding)


class Token:
    alive = weakref.WeakSet()

    def __init__(self, ticket):
        self.ticket = mark(ticket)[0]
        self.alive.add(self)

    def read(self):
        return self.ticket


def keep(rref, ticket):
    POCKET[:] = [*POCKET[-10:], (rref, ticket)]


def items(ticket, size):
    token = Token(ticket)  # which shows whether the generator gets closed
    for number in range(20):
        yield number, bytes(size), rpc.RRef(token) if number == 3 else None


@batched(4, 0.002)
def mark_all(tickets):
    return [mark(ticket)[0] for ticket in tickets]


def mark_here(ticket, padding):
    return mark(f"{ticket}@{rpc.get_worker_info().id}", padding)[1]


async def wait_for_interrupt(ticket):
    mark(ticket)
    await asyncio.Event().wait()


def stream_batch_broadcast_or_interrupt(chance, ticket, first, second):
    kind = chance.randrange(4)
    if kind == 0:
        size, wanted = chance.choice([0, 0, 200_000]), chance.choice([2, 20])
        with rpc.stream(first, items, (ticket, size), ahead=4) as stream:
            got = [(number, len(data)) for number, data, _ in itertools.islice(stream, wanted)]
        assert got == [(number, size) for number in range(wanted)]
    elif kind == 1:
        assert rpc.rpc_sync(first, mark_all, (ticket,)) == ticket
    elif kind == 2:
        padding, targets = bytes(chance.choice([0, 500_000])), sorted({first, second})
        for future in rpc.broadcast(targets, mark_here, (ticket, padding)):
            with contextlib.suppress(rpc.WorkerLost):
                assert future.wait() == len(padding)
    else:
        future = rpc.rpc_async(first, wait_for_interrupt, (ticket,))
        if chance.random() < 0.5:
            rpc.rpc_async(first, int).exception()  # so that it has started
        future.interrupt()
        assert isinstance(future.exception(), rpc.CallCancelled | rpc.WorkerLost)


def one_call(chance, ticket):
    first, second = chance.randrange(SIZE), chance.randrange(SIZE)
    kind = chance.randrange(8)
    if kind >= 5:
        stream_batch_broadcast_or_interrupt(chance, ticket, first, second)
    elif kind == 0:
        padding = bytes(chance.choice([0, 200_000, 3_000_000]))
        assert rpc.rpc_sync(first, mark, (ticket, padding)) == (ticket, len(padding))
    elif kind == 1:
        assert rpc.rpc_sync(first, rpc.rpc_sync, (second, mark, (ticket,))) == (ticket, 0)
    elif kind == 2:
        rpc.rpc_sync(second, keep, (rpc.remote(first, Token, (ticket,)), ticket))
    elif POCKET:
        rref, expected = chance.choice(POCKET[:])
        if kind == 3:
            assert rref.rpc_sync().read() == expected
        else:
            rpc.rpc_async(first, keep, (rref, expected)).wait()


def load(name, stop):
    chance, answered = random.Random(f"{os.environ['SEED']} {name}"), 0
    for number in range(1_000_000):
        if stop.is_set():
            break
        try:
            one_call(chance, f"{name}.{number}")
            answered += 1
        except rpc.WorkerLost:
            stop.wait(0.001)
        if number == 30:
            say("loaded")
    return answered


def is_clean():
    gc.collect()
    info = rpc.debug_info()
    return not (Token.alive or info["num_owner_rrefs"] or info["num_user_rrefs"])


def main():
    options = rpc.Options(rpc_timeout=0, init_timeout=30)
    rpc.init_rpc(rpc_backend_options=options)
    stop = threading.Event()
    loads = [fork(load, f"{rpc.get_worker_info().id}.{thread}", stop) for thread in range(2)]
    while sys.stdin.readline() == "progress\n":
        for rank in range(SIZE):
            with contextlib.suppress(rpc.WorkerLost):
                rpc.rpc_sync(rank, int)
        say(f"reconnections {rpc.debug_info()['reconnections']}")
    stop.set()
    say(f"answered {sum(wait_all(loads))}")
    while sys.stdin.readline() == "view\n":
        say(f"view {json.dumps([each.id for each in rpc.get_worker_infos()])}")
    eventually(lambda: POCKET.clear() or is_clean())
    say("clean")
    rpc.shutdown()


if __name__ == "__main__":
    main()
