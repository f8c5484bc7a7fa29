"""Rings and segments between real neighbours, and what they leave for others."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from groups import Member, form, local_url
from hosts import require
from support import echo, eventually

import rpcfast as rpc
from rpcfast._rpc.agent import current_agent
from rpcfast._runtime import cgroup
from rpcfast.futures import wait_all

pytestmark = pytest.mark.needs_shared_memory
SEEN = []


def ring_frames(to=1):
    return current_agent().find(to).link.ring_frames


def open_rings(to=1):
    eventually(lambda: rpc.rpc_sync(to, ring_frames, (0,)) and ring_frames(to))


def note(number, _padding):
    SEEN.append(number)


def seen():
    return SEEN


@pytest.mark.parametrize("polling", [True, False])
def test_order_holds_across_the_ring_and_the_socket(cluster, polling):
    cluster(num_worker_threads=1, polling=polling)
    open_rings()
    # The largest do not fit the ring, and a run of the others fills it.
    sizes = [0, 100, 60_000, 60_000, 131_000] * 400
    before = ring_frames()
    wait_all([rpc.rpc_async(1, note, (n, bytes(size))) for n, size in enumerate(sizes)])
    assert rpc.rpc_sync(1, seen) == list(range(len(sizes)))
    assert 0 < ring_frames() - before < len(sizes)


@pytest.mark.parametrize("options", [{"shared_memory_bytes": 0}, {"transport": "tcp"}])
def test_without_shared_memory_everything_goes_through_zeromq(cluster, options):
    cluster(**options)
    assert [rpc.rpc_sync(1, echo, (n,)) for n in range(50)] == list(range(50))
    assert ring_frames() == rpc.rpc_sync(1, ring_frames, (0,)) == 0
    assert "memfd:rpcfast" not in Path(f"/proc/{rpc.rpc_sync(1, os.getpid)}/maps").read_text()


def test_a_sleeper_is_woken_at_every_moment_of_falling_asleep(cluster):
    cluster()
    open_rings()
    worker = rpc._worker.lifecycle.current_worker
    for stop_timer in rpc.rpc_sync, lambda _, function: function():
        # The timer would find a frame whose wake-up was lost.
        stop_timer(1, lambda: worker()._control.ask(worker()._control._timers.clear))
    for number in range(600):
        until = time.perf_counter() + number * 2e-6
        while time.perf_counter() < until:
            pass
        assert rpc.rpc_async(1, echo, (number,), timeout=0).wait(30) == number


def threads_of(process):
    return [psutil.Process(each.id) for each in process.threads()]


def damage_rings(pid):
    """Those that this process shares with another, apart from their positions."""

    def rings(pid):
        lines = map(str.split, Path(f"/proc/{pid}/maps").read_text().splitlines())
        return {words[4]: words[0] for words in lines if "/memfd:rpcfast" in words}

    for inode in rings("self").keys() & rings(pid).keys():
        start, end = (int(each, 16) for each in rings("self")[inode].split("-"))
        ctypes.memset(start + 256, 0xA5, end - start - 256)


def damage_an_unread_call():
    open_rings()
    reader = psutil.Process(rpc.rpc_sync(1, os.getpid))
    reader.suspend()
    eventually(lambda: all(each.status() == psutil.STATUS_STOPPED for each in threads_of(reader)))
    call = rpc.rpc_async(1, echo, (1,), timeout=0)
    damage_rings(reader.pid)
    reader.resume()
    return type(call.exception()).__name__


@pytest.mark.logs_errors("has declared this worker")
def test_a_damaged_ring_is_a_lost_peer(launch):
    writer, reader, third = form([Member(launch) for _ in range(3)], local_url())
    assert writer("import test_short_cut as t ;; t.damage_an_unread_call()") == "WorkerLost"
    reader.sees("w1", "w2")
    third.reaches("w1", reader)
    assert "the ring is damaged" in reader.process.output


def flood():
    for number in range(10**9):
        rpc.rpc_async(0, note, (number, bytes(number % 7 * 20_000)), timeout=0)


def test_what_a_killed_writer_sent_is_a_prefix(cluster):
    SEEN.clear()
    cluster(num_worker_threads=1)
    pid, flooding = rpc.rpc_sync(1, os.getpid), rpc.rpc_async(1, flood, timeout=0)
    eventually(lambda: len(SEEN) > 500)
    os.kill(pid, signal.SIGKILL)
    assert isinstance(flooding.exception(), rpc.WorkerLost)
    got = SEEN[:]
    assert got == list(range(len(got)))


def test_an_idle_worker_stops_polling(cluster):
    def share_of_a_core():
        before = time.process_time()
        time.sleep(1)
        return time.process_time() - before

    cluster()
    open_rings()
    assert rpc.rpc_sync(1, share_of_a_core) < 0.1  # bench/ has the figure


def test_outgrown_segments_are_dropped(cluster):
    cluster()
    data = bytes(24 << 20)
    for megabytes in range(4, 25):
        rpc.rpc_sync(1, len, (data[: megabytes << 20],))
    assert 0 < rpc.debug_info()["shared_memory_bytes"] <= 3 * len(data)


@pytest.fixture
def control_group(tmp_path, monkeypatch):
    def make(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        cgroup._memory_folders.cache_clear()

    monkeypatch.setattr(cgroup, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "_MEMBERSHIP", tmp_path / "membership")
    yield make
    cgroup._memory_folders.cache_clear()


def test_the_limits_of_either_version_of_control_groups(control_group):
    files = {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000", "a/b/memory.max": "max"}
    files |= {"a/memory.max": "1000", "a/memory.current": "700", "a/memory.stat": "inactive_file 5"}
    control_group("0::/a/b\n", files)
    assert (cgroup.cpu_quota(), cgroup.memory_headroom()) == (0.5, 305)
    files = {"cpu,cpuacct/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    files |= {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "100"}
    control_group("2:cpu,cpuacct:/x\n1:memory:/x\n", files)
    assert (cgroup.cpu_quota(), cgroup.memory_headroom()) == (1.5, 800)


def test_a_quota_is_found_in_whichever_order_its_controllers_are_listed(control_group):
    files = {"cpu,cpuacct/x/cpu.cfs_quota_us": "50000", "cpu,cpuacct/x/cpu.cfs_period_us": "100000"}
    control_group("2:cpuacct,cpu:/x\n", files)
    assert cgroup.cpu_quota() == 0.5


def test_the_limit_at_which_memory_is_throttled_counts(control_group):
    control_group("0::/\n", {"memory.max": "1000", "memory.high": "800", "memory.current": "700"})
    assert cgroup.memory_headroom() == 100


def test_segments_stay_within_the_memory_limit(cluster, control_group):
    cluster()
    control_group("0::/\n", {"memory.max": str(108 << 20), "memory.current": str(100 << 20)})
    assert rpc.rpc_sync(1, len, (bytes(16 << 20),)) == 16 << 20
    assert rpc.debug_info()["shared_memory_bytes"] == 0


def test_the_soft_limit_on_descriptors_is_raised_at_the_start(launch):
    member, hard = Member(launch), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    member(f"import resource as r ;; r.setrlimit(r.RLIMIT_NOFILE, (256, {hard}))")
    member.join(local_url(), "w0").result()
    assert member("r.getrlimit(r.RLIMIT_NOFILE)[0]") >= min(hard, 65536)


LOCK_IS_HELD = (
    "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
)


@pytest.mark.unsanitized
def test_across_pid_namespaces_no_other_file_is_opened(launch, tmp_path):
    require("unshare")
    own_pids = "unshare", "--pid", "--fork", "--mount-proc"
    if launch.command(*own_pids, "true").popen.wait():
        pytest.skip("pid namespaces are not permitted")
    # Both are pid 1, so each descriptor that the sender names is the receiver's locked file.
    sender, receiver = form([Member(launch, *own_pids) for _ in range(2)], local_url())
    sender("spent = [os.open(os.devnull, 0) for _ in range(200)] ;; 0")
    receiver(
        "import fcntl ;; locked = open('locked', 'w') ;; fcntl.lockf(locked, fcntl.LOCK_EX) ;; "
        "len([os.dup(locked.fileno()) for _ in range(400)])"
    )
    assert sender("{rpc.rpc_sync(1, len, (bytes(1 << 20),)) for _ in range(10)}") == {1 << 20}
    taken = subprocess.run(
        [sys.executable, "-c", LOCK_IS_HELD, tmp_path / "locked"], stderr=subprocess.PIPE
    )
    assert b"BlockingIOError" in taken.stderr


@pytest.mark.unsanitized
def test_a_grandchild_sees_what_its_parent_wrote_to_a_received_array(launch):
    pytest.importorskip("numpy")
    script = """
        import os, numpy, rpcfast as rpc

        with rpc.LocalCluster(1):
            array = rpc.rpc_sync(1, numpy.zeros, (1 << 20,))
            if os.fork() == 0:
                array[0] = 7
                if os.fork() == 0:
                    os._exit(int(array[0]))
                os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
            print(os.waitstatus_to_exitcode(os.wait()[1]), array[0])
    """
    assert launch.script(script, env={"PYTHONWARNINGS": "ignore"}).finish() == "7 0.0\n"
