"""A worker's counters and calls in flight, as plain data."""

import os
from typing import Any

from rpcfast._worker.worker import Worker


def describe_worker(worker: Worker) -> dict[str, Any]:
    agent, peers = worker.agent, list(worker.agent.peers.values())
    live = agent.live_peers()
    served = [(peer.name, *call) for peer in live for call in agent.callee.in_progress(peer)]
    return {
        "name": agent.own.name,
        "rank": agent.own.rank,
        "pid": os.getpid(),
        "workers": [peer.name for peer in live],
        "lost": sorted({p.name for p in peers} - {p.name for p in live}),
        "shutting_down": worker.group.shutdown.begun,
        "calls_served": agent.callee.served,
        "calls_failed": agent.callee.failed,
        "calls_out": [
            {"callee": callee, "function": function, "seconds": seconds}
            for callee, function, seconds in agent.caller.in_flight()
        ],
        "calls_in": [
            {"caller": caller, "function": function, "seconds": seconds, "stage": stage}
            for caller, function, seconds, stage in served
        ],
        "bytes_sent": sum(peer.link.sent_bytes for peer in peers),
        "bytes_received": sum(peer.link.received_bytes for peer in peers),
        "reconnections": sum(peer.link.reconnections for peer in peers),
        "shared_memory_bytes": worker.transport.segments.size,
        "num_autograd_contexts": len(worker.autograd.contexts.open),
        **worker.rrefs.registry.counts(),
    }
