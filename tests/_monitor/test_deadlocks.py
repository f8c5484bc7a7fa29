"""Each way of waiting for a call can close a cycle, and status names them all."""

import asyncio
import os

import pytest
from groups import local_url
from support import eventually

import rpcfast as rpc
from rpcfast import monitor


@rpc.functions.one_at_a_time
class Actor:
    def read(self):
        return 0

    def items(self):
        yield 0

    def by_rpc_sync(self, me):
        rpc.rpc_sync(2, call_back, args=(me,))

    def by_wait_all(self, me):
        rpc.futures.wait_all([rpc.rpc_async(2, call_back, args=(me,))])

    def by_then(self, me):
        rpc.rpc_async(2, call_back, args=(me,)).then(rpc.futures.Future.wait).wait()

    def by_to_here(self, me):
        rpc.remote(2, call_back, args=(me,)).to_here()

    def by_stream(self, me):
        list(me.stream().items())

    async def by_await(self, me):
        await rpc.rpc_async(2, call_back, args=(me,))

    async def by_gather(self, me):
        await asyncio.gather(rpc.rpc_async(2, call_back, args=(me,)))

    @rpc.functions.async_execution
    def by_returned_future(self, me):
        return rpc.rpc_async(2, call_back, args=(me,))

    def no_wait(self, me):
        rpc.rpc_async(2, call_back, args=(me,)).add_done_callback(rpc.futures.Future.exception)
        rpc.rpc_sync(2, os.read, args=(rpc.rpc_sync(2, os.pipe)[0], 1))


def call_back(actor):
    return actor.rpc_sync().read()


async def nothing():
    pass


async def by_blocking_the_loop():
    rpc.rpc_sync(rpc.get_worker_info(), nothing)


@pytest.mark.logs_errors("nobody looked")  # at the end, of the coroutines that are cancelled
def test_every_kind_of_wait(cluster):
    url = local_url()
    cluster(2, init_method=url, secret=os.environ["RPCFAST_SECRET"], rpc_timeout=0)
    ways = [name for name in vars(Actor) if name.startswith("by_")]
    actors = {way: rpc.remote(1, Actor) for way in [*ways, "no_wait"]}
    calls = [getattr(actor.rpc_async(), way)(actor) for way, actor in actors.items()]
    calls.append(rpc.rpc_async(2, by_blocking_the_loop))
    for call in calls:
        call.add_done_callback(rpc.futures.Future.exception)
    found = set()

    def all_are_found():
        found.update(call["function"] for each in monitor.status(url)["deadlocks"] for call in each)
        return found >= {*ways, "by_blocking_the_loop"}

    eventually(all_are_found)
    assert "no_wait" not in found
