"""Each problem that is planted in the example is found by one command."""

import collections
import re
import signal
import sys

import pytest
from groups import Member, form, local_url
from support import TESTS, eventually

import rpcfast as rpc
from rpcfast import monitor


def test_one_command_finds_each_problem(launch, tmp_path):
    url = local_url()
    job = launch.script(TESTS.parent / "examples" / "planted_problems.py", "--at", url)
    job.expect("rpcfast profile")
    eventually(lambda: "".join(monitor.stacks(url).values()).count("waiting for deposit") == 2)
    stacks, status, profile = (
        launch.command(sys.executable, "-m", "rpcfast", *words.split(), "--join", url)
        for words in ("stacks", "status", "profile --seconds 1 --stacks stacks.txt")
    )

    hung = re.search(r"serving restore for worker0.*?\n\n", stacks.finish(), re.DOTALL)[0]
    assert "in wait_for_checkpoint\n    written.wait()  # the hang" in hung

    assert "subprocess" not in stacks.output and "line None" not in stacks.output

    deadlock = status.finish().partition("Deadlock")[2]
    for here, there in ("worker1", "worker2"), ("worker2", "worker1"):
        assert f"{here}, from worker0, waits for its call of deposit on {there}" in deadlock
        assert f"{here}, from {there}, waits behind the one_at_a_time object Account" in deadlock

    assert re.search(r"worker2 .* 200\.0 MB load_batch \(20, 200\.0 MB\)", status.output)

    assert re.search(r"serve#restore\(worker0 -> worker1\) .* 1\n", profile.finish())  # unfinished
    innermost = collections.Counter()
    for line in (tmp_path / "stacks.txt").read_text().splitlines():
        if line.startswith("worker3;"):
            innermost[line.split(";")[-1].split()[0]] += int(line.split()[-1])
    assert innermost.most_common(1)[0][0] == "drop_duplicates"

    job.signal(signal.SIGINT)
    assert "Traceback" not in job.finish()


def test_a_frozen_rendezvous_host_gets_the_py_spy_command_too(launch):
    (host,) = form([Member(launch)], url := local_url())
    host.process.signal(signal.SIGSTOP)
    with pytest.raises(rpc.CallTimeout, match=f"py-spy dump --pid {host.pid}$"):
        monitor.stacks(url, timeout=0.01)
