"""Large groups on one machine, with default settings. Reads /proc, so it needs Linux.

Run as a script, this file is one worker.
"""

import json
import os
import statistics
import subprocess
import sys
import time


def usage():
    with open("/proc/self/smaps_rollup") as file:
        sizes = {row[0]: int(row[1]) / 1024 for row in map(str.split, file) if row[-1] == "kB"}
    counts = {name: len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")}
    return {"rss": sizes["Rss:"], "pss": sizes["Pss:"], **counts}


def work():
    import rpcfast as rpc

    rpc.init_rpc()
    ready = time.monotonic()
    calls = [rpc.rpc_async(each, os.getpid) for each in rpc.get_worker_infos()]
    reached = len(set(rpc.futures.wait_all(calls)))
    rpc.barrier()
    figures = {"ready": ready, "talked": time.monotonic(), "reached": reached, **usage()}
    rpc.shutdown()
    print(json.dumps(figures))


def run_group(size):
    """Each worker's figures, with times counted from the start of the first process."""
    from rpcfast.cli._run import free_port

    port = str(free_port())
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(size)}
    env["RPCFAST_SECRET"] = os.urandom(16).hex()
    command, began = [sys.executable, __file__], time.monotonic()
    workers = [
        subprocess.Popen(command, env={**env, "RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(size)
    ]
    try:
        outputs = [worker.communicate(timeout=110)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    ended = time.monotonic()
    assert [worker.returncode for worker in workers] == [0] * size
    rows = [json.loads(output) for output in outputs]
    assert {row["reached"] for row in rows} == {size}
    ready, talked = (max(row[key] for row in rows) for key in ("ready", "talked"))
    medians = {k: statistics.median(row[k] for row in rows) for k in ("rss", "pss", "fd", "task")}
    return {"start": ready - began, "talk": talked - ready, "end": ended - talked, **medians}


def test_large_groups(capsys):
    figures = {size: run_group(size) for size in (8, 64, 80)}
    lines = ["", "workers  start s  all to all s  shutdown s  RSS MB  PSS MB  descriptors  threads"]
    row = "{:7} {start:8.2f} {talk:13.2f} {end:11.2f} {rss:7.1f} {pss:7.1f} {fd:12.0f} {task:8.0f}"
    lines += [row.format(size, **each) for size, each in figures.items()]
    for key, unit in ("rss", "MB"), ("fd", "descriptors"):
        slope = (figures[80][key] - figures[8][key]) / 72
        at_1000 = figures[80][key] + 920 * slope
        lines.append(f"{slope:.2f} {unit} for each peer: {at_1000:.0f} for a worker among 1,000")
    with capsys.disabled():
        print("\n".join(lines))


def test_four_workers_start_quickly(capsys):
    import compileall

    import rpcfast

    # Installing compiles a package, as it has zmq; a checkout may have no bytecode yet.
    assert compileall.compile_dir(os.path.dirname(rpcfast.__file__), quiet=1)

    def bare():
        began = time.monotonic()
        subprocess.run([sys.executable, "-c", "import zmq"], check=True)
        return time.monotonic() - began

    rounds = [(bare(), run_group(4)["start"]) for _ in range(5)]
    one, four = map(statistics.median, zip(*rounds, strict=True))
    with capsys.disabled():
        print(f"\nfour workers: {four:.3f} s; bare Python with zmq: {one:.3f} s; {four / one:.1f}x")
    assert four < 10 * one


if __name__ == "__main__":
    work()
