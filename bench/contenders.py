"""Runs the same work on rpcfast, torch, RPyC and bare ZeroMQ, each in processes of its own.

python bench/contenders.py LIBRARY SCENARIO      prints seconds per piece of work, as JSON
"""

import importlib
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ.setdefault("RPCFAST_SECRET", os.urandom(16).hex())

MODULES = {
    "rpcfast": {
        "rpc": "rpcfast",
        "futures": "rpcfast.futures",
        "profiler": "rpcfast.profiler",
        "autograd": "rpcfast.autograd",
        "optim": "rpcfast.optim",
        "nn": "rpcfast.nn",
    },
    "torch": {
        "rpc": "torch.distributed.rpc",
        "futures": "torch.futures",
        "profiler": "torch.autograd.profiler_legacy",
        "autograd": "torch.distributed.autograd",
        "optim": "torch.distributed.optim",
        "nn": "torch.distributed.nn",
    },
}
LINKS = {
    "default": {"rpcfast": {}, "torch": {}},
    "tcp": {
        "rpcfast": {"transport": "tcp", "encrypt": False},
        "torch": {"_transports": ["uv"], "_channels": ["basic"]},
    },
    "encrypted": {"rpcfast": {"transport": "tcp"}},
}


def load(library):
    parts = {part: importlib.import_module(name) for part, name in MODULES[library].items()}
    return SimpleNamespace(name=library, **parts)


def timings(work, count, pause=0):
    """Sorted seconds for each of `count` runs, after a warm-up."""
    times = []
    for _ in range(count + max(3, count // 10)):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
        if pause:
            time.sleep(pause)
    return sorted(times[-count:])


def median(work, count, pause=0):
    return statistics.median(timings(work, count, pause))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def join(library, rank, size, port, link):
    rpc = load(library).rpc
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}", rpc_timeout=200, **LINKS[link][library]
    )
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=options)
    return rpc


def serve(*where):
    join(*where).shutdown()


def in_group(library, scenario):
    if scenario.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: scenario.cores])
    spawn, port = multiprocessing.get_context("spawn"), free_port()
    others = [
        spawn.Process(
            target=serve, args=(library, rank, scenario.size, port, scenario.link), daemon=True
        )
        for rank in range(1, scenario.size)
    ]
    for process in others:
        process.start()
    rpc = join(library, 0, scenario.size, port, scenario.link)
    figures = scenario.work(load(library))
    rpc.shutdown()
    for process in others:
        process.join()
    return figures


def serve_rpyc(port, ready):
    import rpyc
    from rpyc.utils.server import OneShotServer

    class Echo(rpyc.Service):
        def exposed_echo(self, value):
            return value

    server = OneShotServer(Echo, hostname="127.0.0.1", port=port)
    server.listener.listen()
    ready.set()
    server.start()


def rpyc_round_trip():
    import rpyc

    port, ready = free_port(), multiprocessing.Event()
    multiprocessing.Process(target=serve_rpyc, args=(port, ready), daemon=True).start()
    ready.wait()
    echo = rpyc.connect("127.0.0.1", port).root.echo
    return {"small call": median(lambda: echo(7), 3000)}


def zeromq_round_trip():
    """The floor: a compiled echo of a few bytes over ipc, in which both sides poll."""
    import tempfile

    import pyximport
    import zmq

    import rpcfast

    with tempfile.TemporaryDirectory() as folder:
        sys.path.append(str(Path(rpcfast.__file__).parents[1]))  # for its .pxd files
        pyximport.install(build_dir=folder, language_level=3)
        floor = importlib.import_module("zeromq_floor")
        count, endpoint = 5000, f"ipc://{folder}/socket"

        def answer():
            with zmq.Context() as context, context.socket(zmq.DEALER) as server:
                server.bind(endpoint)
                floor.answer(server, count)

        other = multiprocessing.get_context("fork").Process(target=answer, daemon=True)
        other.start()
        with zmq.Context() as context, context.socket(zmq.DEALER) as client:
            client.connect(endpoint)
            seconds = statistics.median(floor.ask(client, count))
        other.join()
    return {"small call": seconds}


def run(library, scenario):
    """Measure in a fresh process."""
    command = [sys.executable, __file__, library, scenario]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise RuntimeError(f"{scenario} failed on {library}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main(library, name):
    from scenarios import SCENARIOS

    if library in MODULES:
        figures = in_group(library, SCENARIOS[name])
    else:
        figures = {"rpyc": rpyc_round_trip, "zeromq": zeromq_round_trip}[library]()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
