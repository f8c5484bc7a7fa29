"""A worker's counters and calls in flight, as plain data."""

import os
from typing import Any

from rpcfast._worker.worker import Worker


def describe_worker(worker: Worker) -> dict[str, Any]:
    agent = worker.agent
    live = agent.live_peers()
    known = {peer.name for peer in list(agent.peers.values()) if not peer.is_client}
    return worker_totals(worker) | {
        "workers": [peer.name for peer in live],
        "lost": sorted(known - {peer.name for peer in live}),
        "calls_out": [
            {"callee": callee, "function": function, "seconds": seconds}
            for callee, function, seconds in agent.caller.in_flight()
        ],
        "calls_in": [
            {"caller": peer.name, "function": function, "seconds": seconds, "stage": stage}
            for peer in agent.live_peers(clients=True)
            for function, seconds, stage in agent.callee.in_progress(peer)
        ],
    }


def worker_totals(worker: Worker) -> dict[str, Any]:
    """The part that takes no longer however many calls are in flight."""
    agent = worker.agent
    links = [peer.link for peer in list(agent.peers.values())]

    def total(counter: str) -> int:
        return agent.forgotten_totals[counter] + sum(getattr(link, counter) for link in links)

    return {
        "name": agent.own.name,
        "rank": agent.own.rank,
        "pid": os.getpid(),
        "shutting_down": worker.group.shutdown.begun,
        "calls_served": agent.callee.served,
        "calls_failed": agent.callee.failed,
        "calls_interrupted": agent.callee.interrupted,
        "batches": agent.callee.batches,
        "streams": agent.callee.open_streams,
        "bytes_sent": total("sent_bytes"),
        "bytes_received": total("received_bytes"),
        "reconnections": total("reconnections"),
        "shared_memory_bytes": worker.transport.segments.size,
        "num_autograd_contexts": len(worker.autograd.contexts.open),
        **worker.rrefs.registry.counts(),
    }
