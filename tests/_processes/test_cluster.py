"""Cluster: through a launcher on this host, and through a real sshd on hosts of the test's own."""

import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from hosts import network, require, run
from support import eventually, is_running

import rpcfast as rpc
from rpcfast._processes import spawn, tuning


@pytest.fixture
def options(base_options):
    return rpc.Options(bind_address="127.0.0.1", **base_options)


def test_workers_print_restart_and_are_added(options, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    launcher = ["sh", "-c", 'printf "Welcome to $0"; unset OMP_NUM_THREADS; HOST=$0 exec "$@"']
    cluster = rpc.Cluster({"a": 1, "b": 1}, options, restarts=1, launcher=[*launcher, "{host}"])
    with cluster as (first, second):
        assert rpc.rpc_sync(second, os.getenv, ("HOST",)) == "b"
        assert rpc.rpc_sync(second, os.getenv, ("OMP_NUM_THREADS",)) == "3"
        rpc.rpc_sync(first, print, ("é" * 100_000,))

        before = cluster.pid(first)
        cluster.restart(first)
        assert rpc.rpc_sync(first, os.getpid) == cluster.pid(first) != before

        # A host's supervisor takes its workers with it, and the launcher is run again.
        lost = cluster.pid(second)
        psutil.Process(lost).parent().kill()
        (third,) = cluster.add()
        assert rpc.rpc_sync(third, os.getenv, ("HOST",)) == "a"
        assert rpc.rpc_sync(third, spawn.own_index) == 1
        eventually(lambda: cluster.pid(second) not in (0, lost))
        eventually(lambda: second in rpc.get_worker_infos())
        assert rpc.rpc_sync(second, os.getpid) == cluster.pid(second)
        pids = [before, lost, *map(cluster.pid, (first, second, third))]
    assert not any(map(is_running, pids))
    output = capsys.readouterr()
    assert output.out == "é" * 100_000 + "\n"
    assert "[a] Welcome to a\n" in output.err


OTHER_PYTHON = """echo 'rpcfast<< ["hello", {"Python": "cpython 2.7"}, 1]'; exec sleep 60"""


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"launcher": ["absent-launcher"]}, "cannot be run.*absent-launcher"),
        ({"launcher": ["sh", "-c", "echo no such pod >&2; exit 9"]}, "code 9.\n    no such pod"),
        ({"launcher": ["sh", "-c", 'exec "$0" -IS "$@"']}, "No module named 'rpcfast'"),
        ({"launcher": ["sh", "-c", OTHER_PYTHON]}, "Python is cpython 2.7 there"),
        ({"launcher": ["sh", "-c", OTHER_PYTHON.replace("1]", "warning")]}, "garbled.*warning"),
    ],
    ids=["no launcher", "no host", "no rpcfast", "another python", "garbled"],
)
def test_a_failure_names_the_host_and_the_cause(options, settings, words, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rpc.StartupError, match=f"(?s)on 'far': .*{words}"):
        rpc.Cluster({"far": 1}, options, **settings).start()


def test_a_slow_start_shows_its_progress(options, caplog, monkeypatch):
    monkeypatch.setattr(tuning, "START_REPORT_SECONDS", 0.05)
    options.init_timeout = 0.3
    with pytest.raises(rpc.StartupError, match=r"gave up after 0\.3 s of waiting for 'slow'"):
        rpc.Cluster(["slow"], options, launcher=["sh", "-c", "exec sleep 60"]).start()
    assert "for 'slow' to start (1 of 1 hosts)" in caplog.text


@pytest.fixture
def ssh(launch, tmp_path):
    """Host 0 runs drivers. Hosts 1 and 2 run sshd, and see nothing of the folder `project`."""
    require("ssh", "ssh-keygen", "unshare")
    if not (sshd := shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("sshd is not installed")
    (project := tmp_path / "project").mkdir()
    for key in "host", "user":
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key)
    (tmp_path / "known").write_text(f"10.77.0.* {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "sshd_config").write_text(
        f"HostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\nStrictModes no\n"
        f"PidFile none\nSetEnv PYTHONPATH={Path(rpc.__file__).parents[1]} HOME={tmp_path}\n"
        "ClientAliveInterval 20\n"  # or a session behind a cut cable outlives the tests
    )
    (tmp_path / "ssh_config").write_text(
        f"IdentityFile {tmp_path}/user\nIdentityAgent none\nUserKnownHostsFile {tmp_path}/known\n"
        "KexAlgorithms curve25519-sha256\n"
    )
    # ssh reads its settings from the real home folder unless it is given a file.
    wrapper = tmp_path / "ssh"
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {tmp_path}/ssh_config "$@"\n')
    wrapper.chmod(0o700)
    hide = (
        f'mount -t tmpfs none /run && mkdir /run/sshd && mount -t tmpfs none {project} && exec "$@"'
    )
    with network(3) as hosts:
        for host in 1, 2:
            words = (
                "unshare",
                "--mount",
                "sh",
                "-c",
                hide,
                "sh",
                sshd,
                "-Def",
                tmp_path / "sshd_config",
            )
            launch.command(*hosts.on(host), *words).expect("listening")

        def driver(source):
            script = launch.write(source).rename(project / "driver.py")
            path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
            return launch.command(*hosts.on(0), sys.executable, script, env=path)

        yield hosts, driver


@pytest.mark.unsanitized
def test_ssh_starts_workers_that_outlive_neither_a_cable_nor_their_driver(ssh):
    hosts, start_driver = ssh
    driver = start_driver("""
        import ctypes, os, rpcfast as rpc

        def hold_the_gil():
            print("holding", os.getpid())
            ctypes.PyDLL(None).sleep(600)

        options = rpc.Options(heartbeat_timeout=3, secret="never on a command line")
        a, b = rpc.Cluster({"10.77.0.2": 1, "10.77.0.3": 1}, options).start()
        assert rpc.rpc_sync(a, rpc.rpc_sync, (b, os.path.exists, (__file__,))) is False
        calls = [rpc.rpc_async(a, hold_the_gil, timeout=0)]
        input()
        calls += [rpc.rpc_async(b, hold_the_gil, timeout=0)]
        print("first:", type(calls[0].exception()).__name__)
        input()
    """)
    first = int(driver.expect("holding").split()[1])
    driver.tell()
    second = int(driver.expect("holding").split()[1])
    commands = [each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"])]
    assert not any("never on a command line" in word for words in commands for word in words)
    run(*hosts.on(1), "ip", "link", "set", "eth0", "down")
    driver.expect("first: WorkerLost")
    eventually(lambda: not is_running(first))
    assert is_running(second)
    driver.signal(signal.SIGKILL)
    eventually(lambda: not is_running(second))


@pytest.mark.unsanitized
def test_ssh_says_why_it_cannot_start_a_host(ssh):
    hosts, start_driver = ssh
    rules = "table inet f { chain c { type filter hook input priority 0; %s; }; }"
    hosts.filter(0, rules % "iifname eth0 tcp flags == syn reject with tcp reset")
    driver = start_driver("""
        import rpcfast as rpc

        for host in "fd77::2", "nobody@10.77.0.2", "10.77.0.3":
            try:
                rpc.Cluster([host]).start()
            except rpc.StartupError as error:
                print(*str(error).split())
    """)
    assert "Host key verification failed" in driver.expect("Cannot start workers on 'fd77::2'")
    assert "Permission denied" in driver.expect("Cannot start workers on 'nobody@10.77.0.2'")
    assert "from '10.77.0.3' to 10.77.0.1: Connection refused" in driver.expect("no route back")
    driver.finish()
