"""The `rpcfast` command, run as a user would."""

import json
import os
import shlex
import signal
import sys

import pytest
from groups import Member, form, local_url
from support import eventually, free_port, is_running

from rpcfast import monitor


@pytest.fixture
def rpcfast(launch):
    return lambda *words, **env: launch.command(sys.executable, "-m", "rpcfast", *words, env=env)


MISTAKES = {
    "status --help": (0, "exit codes"),
    "run -n 0 x.py": (2, "whole number"),
    "run -n 1 absent.py": (2, "no script at 'absent.py'"),
    "status --join http://x": (2, "tcp://HOST:PORT"),
    "status --join URL": (3, "No group answers"),
    "profile --join URL -o absent/t.json": (2, "Cannot write"),
    "worker --join URL --name 'a b'": (2, "name"),
    "RPCFAST_ENCRYPT=maybe worker --join URL": (2, "RPCFAST_ENCRYPT"),
}


@pytest.fixture(scope="module")
def mistakes(launch_once):
    """They all start at once."""
    url, processes = local_url(), {}
    for line in MISTAKES:
        words = shlex.split(line.replace("URL", url))
        env = dict([words.pop(0).split("=")]) if "=" in words[0] else {}
        processes[line] = launch_once.command(sys.executable, "-m", "rpcfast", *words, env=env)
    return processes


@pytest.mark.parametrize("line", MISTAKES)
def test_mistakes_get_a_line_and_a_code(mistakes, line):
    code, text = MISTAKES[line]
    output = mistakes[line].finish(code)
    assert text in output and "Traceback" not in output


def test_run_labels_output_and_passes_arguments(launch, rpcfast):
    script = launch.write("""
        import sys, rpcfast as rpc
        rpc.init_rpc()
        print(len(rpc.all_gather(0)), sys.argv[1:], end="")
        rpc.shutdown()
    """)
    lines = rpcfast("run", "-n", 2, script, "-n", "[x]").finish().splitlines()
    assert sorted(lines[1:]) == [f"[rank {rank}] 2 ['-n', '[x]']" for rank in range(2)]


def test_run_reports_the_worker_that_failed_first(launch, rpcfast):
    script = launch.write("""
        import atexit, os, sys, time, rpcfast as rpc
        if os.environ["RANK"] == "1":
            atexit.register(time.sleep, 4)  # so the failure that it causes is seen long before
        rpc.init_rpc()
        rpc.barrier()
        rank = rpc.get_worker_info().id
        if rank == 1:
            sys.exit(7)
        rpc.rpc_sync(1, time.sleep, (60,)) if rank == 0 else time.sleep(60)
    """)
    assert "rank 1 exited with code 7" in rpcfast("run", "-n", 3, script).finish(7)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_run_leaves_no_process_behind(launch, rpcfast, number):
    script = launch.write("""
        import os, signal, subprocess, time
        if os.environ["RANK"] == "1":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("pids", os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
        time.sleep(60)
    """)
    process = rpcfast("run", "-n", 2, script)
    pids = [pid for _ in range(2) for pid in process.expect("pids").split()[-2:]]
    process.signal(number)
    process.finish(128 + number)
    eventually(lambda: not any(map(is_running, pids)))


def test_worker_finishes_its_calls_on_sigterm(launch, rpcfast):
    port = free_port()
    driver = Member(launch, env={"MASTER_PORT": port})
    driver.join("env://", "driver").result()
    worker = rpcfast("worker", "--join", f"tcp://127.0.0.1:{port}", "--name", "helper")
    worker.expect("helper is serving as rank 1")
    held = "rpc.rpc_sync, ('driver', support.wait_event, ('go', 'began'))"
    driver(f"call = rpc.rpc_async('helper', {held}) ;; support.wait_event('began')")
    worker.signal(signal.SIGTERM)
    worker.expect("finishing")
    assert driver("support.set_event('go') ;; call.wait()") is None
    worker.finish()
    driver.sees("driver")


def test_status_shows_why_a_job_is_stuck(launch, rpcfast):
    url = local_url()
    caller, _, frozen, dead = form([Member(launch) for _ in range(4)], url, num_worker_threads=1)
    caller.begin("rpc.rpc_sync('w1', int, ('x',))").error()
    caller("kept = rpc.remote('w1', list) ;; kept.to_here()")
    dead.kill()
    caller.sees("w0", "w1", "w2")
    os.kill(frozen.pid, signal.SIGSTOP)
    caller("calls = [rpc.rpc_async(to, support.wait_event, ('go',)) for to in (1, 1, 2)] ;; 0")
    caller.begin("rpc.barrier(['w0', 'w1'])")
    table, watch = rpcfast("status", "--join", url), rpcfast("status", "--join", url, "--watch")
    report = json.loads(rpcfast("status", "--join", url, "--json").finish())
    w0, w1, w2, w3 = report["workers"]
    assert [w["state"] for w in (w1, w2, w3)] == ["running", "not answering", "lost"]
    assert (w0["calls_out"], w1["calls_in"], w1["errors"], w1["owned_rrefs"]) == (3, 2, 1, 1)
    assert "barrier" in w0["main_thread"]
    assert sorted((c["caller"], c["callee"], c["stage"]) for c in report["longest_calls"]) == [
        ("w0", "w1", "queued"),
        ("w0", "w1", "running"),
        ("w0", "w2", "unanswered"),
    ]
    assert "wait_event" in table.finish()
    assert "secret" in rpcfast("status", "--join", url, RPCFAST_SECRET="wrong").finish(4)
    watch.expect("A group of 4")
    watch.expect("A group of 4")
    watch.signal(signal.SIGINT)
    watch.finish(130)
    assert list(monitor.profile(url, 0.01, timeout=2).missing) == ["w2"]


def test_profile_attaches_to_a_running_job(launch, rpcfast, tmp_path):
    script = launch.write("""
        import time, rpcfast as rpc
        from rpcfast.profiler import record_function
        def work():
            with record_function("inner"):
                time.sleep(0.002)
        rpc.init_rpc()
        print("ready")
        while True:
            rpc.rpc_sync(1 - rpc.get_worker_info().id, work)
    """)
    port = free_port()
    url = f"tcp://127.0.0.1:{port}"
    rpcfast("run", "-n", 2, "--port", port, script).expect("ready")

    def traced():
        table = rpcfast("profile", "--join", url, "--seconds", 0.3, "-o", "t.json").finish()
        events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
        pids = {event["pid"] for event in events if "inner" in event.get("name", "")}
        return "inner" in table and len(pids) == 2

    def profiled():
        events = monitor.profile(url, 0.3).events()
        return {event.node_id for event in events if "inner" in event.name} == {0, 1}

    def counted():
        rates = [worker["calls_per_second"] for worker in monitor.status(url)["workers"]]
        return len(rates) == 2 and all(rates)

    for shows_both in traced, profiled, counted:
        eventually(shows_both)  # a worker may stall for all of one short sample
