"""Bounds on memory, and what happens at them."""

import asyncio
import os
import resource
import signal
import threading

import numpy as np
import pytest
from support import echo, eventually, out_of_band, set_event, wait_event

import rpcfast as rpc
from rpcfast.futures import fork, wait_all

MB = 1 << 20


def held_len(blob):
    wait_event("go")
    return len(blob)


def fill_the_window():
    return [rpc.rpc_async(1, held_len, (bytes(MB),)) for _ in range(4)]


def waiting_at_callee():
    return len(out_of_band(rpc.debug_info)["calls_in"])


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_sender_waits_for_room_while_other_traffic_moves(cluster, transport):
    cluster(max_pending_bytes=4 * MB, transport=transport)
    calls = fill_the_window()
    with pytest.raises(rpc.CallTimeout, match="max_pending_bytes"):
        rpc.rpc_async(1, echo, (bytes(MB),), timeout=0.05).wait()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        rpc.rpc_async(1, echo, (bytes(MB),))
    assert rpc.rpc_sync(1, echo, ("small calls pass",)) == "small calls pass"
    flood = fork(lambda: [rpc.rpc_async(1, held_len, (bytes(MB),)) for _ in range(50)])
    assert out_of_band(rpc.rpc_sync, 0, echo, ("replies move",)) == "replies move"
    assert (waiting_at_callee(), flood.done()) == (4, False)
    out_of_band(set_event, "go")
    assert wait_all(calls + flood.wait()) == [MB] * 54


def test_a_wait_for_room_ends_when_the_peer_is_lost(cluster):
    cluster(max_pending_bytes=4 * MB, rpc_timeout=0)
    pid = rpc.rpc_sync(1, os.getpid)
    calls = [*fill_the_window(), fork(rpc.rpc_sync, 1, echo, (bytes(MB),))]
    os.kill(pid, signal.SIGKILL)
    assert {type(call.exception()) for call in calls} == {rpc.WorkerLost}


def test_asyncio_waits_for_room_without_blocking_its_loop(cluster):
    cluster(max_pending_bytes=4 * MB)

    async def main():
        await rpc.wait_for_room(1)
        calls = fill_the_window()
        room = asyncio.ensure_future(rpc.wait_for_room(1))
        assert not (await asyncio.wait([room], timeout=0.05))[0]
        out_of_band(set_event, "go")
        await room
        return await asyncio.gather(*calls)

    assert asyncio.run(main()) == [MB] * 4


ORDER = []


def note(value):
    ORDER.append(value if isinstance(value, str) else int(value[0]))
    return ORDER


def test_a_loops_calls_wait_in_order_with_their_arguments_captured(cluster):
    cluster(max_pending_bytes=4 * MB)

    async def main():
        calls, array = fill_the_window(), np.zeros(MB // 8)
        for array[0] in range(10):
            calls.append(rpc.rpc_async(1, note, (array,)))
        late = rpc.rpc_async(1, note, ("late",), timeout=0.05)
        cancelled = rpc.rpc_async(1, note, ("cancelled",))
        created = rpc.remote(1, note, ("small",))
        items = rpc.stream(1, iter, ("ab",))
        assert cancelled.cancel()
        with pytest.raises(rpc.CallTimeout, match=r"max_pending_bytes.*never will"):
            await late
        assert waiting_at_callee() == 4
        out_of_band(set_event, "go")
        await asyncio.gather(*calls)
        return await created, [item async for item in items]

    assert asyncio.run(main()) == ([*range(10), "small"], ["a", "b"])


def test_a_loops_calls_past_the_backlogs_limit_are_refused_and_the_rest_end_with_the_peer(cluster):
    cluster(max_pending_bytes=4 * MB)
    pid, blob = rpc.rpc_sync(1, os.getpid), bytes(MB)

    async def main():
        calls = fill_the_window() + [rpc.rpc_async(1, len, (blob,)) for _ in range(300)]
        with pytest.raises(rpc.Overloaded, match="wait_for_room"):
            rpc.remote(1, len, (blob,))
        room = asyncio.ensure_future(rpc.wait_for_room(1))
        assert not (await asyncio.wait([room], timeout=0.05))[0]
        os.kill(pid, signal.SIGKILL)
        await room
        return await asyncio.gather(*calls, return_exceptions=True)

    kinds = [type(error) for error in asyncio.run(main())]
    assert kinds == [rpc.WorkerLost] * 260 + [rpc.Overloaded] * 44


def test_a_blocking_call_stays_behind_its_threads_backlog(cluster):
    cluster(max_pending_bytes=4 * MB)

    async def main():
        return fill_the_window(), rpc.rpc_async(1, note, (bytes([7]) * MB,))

    asyncio.run(main())
    threading.Timer(0.05, out_of_band, [set_event, "go"]).start()
    assert rpc.rpc_sync(1, note, ("last",)) == [7, "last"]


async def ricochet_async(blob, hops):
    other = 1 - rpc.get_worker_info().id
    calls = [rpc.rpc_async(other, ricochet_async, (blob, hops - 1)) for _ in range(3 * bool(hops))]
    return 1 + sum(await asyncio.gather(*calls))


def test_async_handlers_that_flood_each_other_finish(cluster):
    cluster(max_pending_bytes=MB)
    assert asyncio.run(ricochet_async(bytes(MB), 4)) == 121


def test_tiny_calls_are_bounded_too(cluster):
    cluster(max_pending_bytes=MB, num_worker_threads=1)
    flood = fork(lambda: [rpc.rpc_async(1, held_len, (b"",)) for _ in range(5000)])
    eventually(lambda: waiting_at_callee() > 200)
    assert waiting_at_callee() <= 256
    out_of_band(set_event, "go")
    assert wait_all(flood.wait()) == [0] * 5000


def ricochet(blob, hops):
    other = 1 - rpc.get_worker_info().id
    return rpc.rpc_async(other, ricochet, (blob, hops - 1)).wait() if hops else len(blob)


def flood_the_other():
    other = 1 - rpc.get_worker_info().id
    return wait_all([rpc.rpc_async(other, ricochet, (bytes(MB), 4)) for _ in range(30)])


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_workers_that_flood_each_other_with_nested_calls_finish(cluster, transport):
    cluster(max_pending_bytes=2 * MB, num_worker_threads=2, transport=transport)
    theirs = rpc.rpc_async(1, flood_the_other)
    assert flood_the_other() == theirs.wait() == [MB] * 30


def test_an_oversized_message_is_refused_and_the_link_lives(cluster):
    cluster(max_message_bytes=MB)
    with pytest.raises(rpc.MessageTooLarge, match="max_message_bytes"):
        rpc.rpc_async(1, len, (np.zeros(MB),))
    with pytest.raises(rpc.MessageTooLarge):
        rpc.rpc_sync(1, bytes, (2 * MB,))
    assert rpc.rpc_sync(1, echo, (1,)) == 1


def test_a_small_call_overtakes_a_large_transfer_from_another_thread(cluster):
    cluster(transport="tcp")
    pid = rpc.rpc_sync(1, os.getpid)
    os.kill(pid, signal.SIGSTOP)
    large = rpc.rpc_async(1, len, (bytes(256 * MB),))
    small = fork(rpc.rpc_async, 1, rpc.debug_info).wait()
    os.kill(pid, signal.SIGCONT)
    assert small.wait()["bytes_received"] < 128 * MB
    assert large.wait() == 256 * MB


def test_a_transfer_that_times_out_is_abandoned(cluster):
    cluster(transport="tcp")
    pid, blob = rpc.rpc_sync(1, os.getpid), bytearray(64 * MB)
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(rpc.CallTimeout):
        rpc.rpc_sync(1, len, (blob,), timeout=0.1)
    blob.clear()  # which is refused while anything still holds its memory
    os.kill(pid, signal.SIGCONT)
    assert rpc.rpc_sync(1, rpc.debug_info)["bytes_received"] < 16 * MB


def test_the_pool_of_segments_is_bounded_and_arrays_outlive_the_group():
    with rpc.LocalCluster(1, rpc.Options(shared_memory_bytes=8 * MB)):
        kept = [rpc.rpc_sync(1, np.full, (size * MB // 8, size)) for size in (3, 3, 3, 20, 1)]
        assert rpc.rpc_sync(1, rpc.debug_info)["shared_memory_bytes"] <= 8 * MB
    assert [set(np.unique(array)) for array in kept] == [{3}, {3}, {3}, {20}, {1}]


def test_no_room_for_a_segment_falls_back_to_the_socket(cluster):
    cluster()
    rpc.rpc_sync(1, resource.setrlimit, (resource.RLIMIT_FSIZE, (MB, MB)))
    assert (rpc.rpc_sync(1, np.ones, (MB,)) == 1).all()
    assert rpc.rpc_sync(1, rpc.debug_info)["shared_memory_bytes"] == 0


def test_a_segment_that_cannot_be_mapped_is_sent_through_the_socket(cluster):
    cluster()
    rpc.rpc_sync(1, echo, (1,))
    rpc.rpc_sync(1, resource.setrlimit, (resource.RLIMIT_NOFILE, (8, 8)))
    blobs = [os.urandom(3 * MB + 1), bytearray(os.urandom(MB))]
    assert rpc.rpc_sync(1, echo, (blobs,)) == blobs
    assert rpc.debug_info()["shared_memory_bytes"] == 0


@pytest.mark.unsanitized
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_message_over_two_gibibytes(cluster, transport, long):
    if not long:
        pytest.skip("needs --long, and 5 GiB of memory")
    cluster(transport=transport, encrypt=False, shared_memory_bytes=3 << 30)
    array = np.zeros((2 << 30) + 5, np.uint8)
    array[-1] = 7
    assert rpc.rpc_sync(1, lambda a: (len(a), int(a.sum())), (array,)) == (len(array), 7)
