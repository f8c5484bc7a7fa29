"""Forming a fixed group: each kind of address, starting again, and each way to fail."""

import socket

import pytest
from groups import Member, everyone, form, local_url
from support import free_port


def address(kind, tmp_path):
    port = free_port()
    urls = {"env": "env://", "tcp": f"tcp://localhost:{port}", "file": f"file://{tmp_path}/group"}
    return urls[kind], {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port} if kind == "env" else {}


@pytest.mark.parametrize("kind", ["env", "tcp", "file"])
def test_a_group_forms_again_after_either_shutdown(launch, tmp_path, kind):
    url, env = address(kind, tmp_path)
    members = [Member(launch, env=env) for _ in range(3)]
    for graceful in True, False, False, True:
        for rank, member in reversed(list(enumerate(members))):
            member.join(url, None, rank, 3)
            member.begin(f"rpc.all_gather({rank})")
        for member in members:
            member.result()
            assert member.result() == {"worker0": 0, "worker1": 1, "worker2": 2}
        everyone(members, f"rpc.shutdown({graceful})")
    assert not list(tmp_path.glob("group*"))


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_rank_0_starts_again_before_the_others_have_left(launch, tmp_path, kind):
    url, _ = address(kind, tmp_path)
    first, second = form([Member(launch), Member(launch)], url)
    first("rpc.shutdown(False)")
    first.join(url, "new0", 0, 2)
    second.sees("w1")
    second("rpc.shutdown(False)")
    second.join(url, "new1", 1, 2).result()
    first.result()
    first.sees("new0", "new1")


def test_beside_a_torch_process_group(launch, tmp_path):
    pytest.importorskip("torch")
    _, env = address("env", tmp_path)
    members = [Member(launch, env={**env, "RANK": rank, "WORLD_SIZE": 2}) for rank in range(2)]
    everyone(members, "import torch, torch.distributed as dist ;; 0")
    for url in "env://", f"file://{tmp_path}/group":
        ours = f"rpc.init_rpc(rpc_backend_options=rpc.Options(init_method={url!r}))"
        theirs = f"dist.init_process_group('gloo', {url!r}, rank=int(os.getenv('RANK')), **two)"
        for line in (ours, theirs) if url == "env://" else (theirs, ours):
            everyone(members, f"two = dict(world_size=2) ;; {line}")
        assert everyone(members, "t = torch.ones(1) ;; dist.all_reduce(t) ;; t.item()") == [2, 2]
        members[0].reaches("worker1", members[1])
        everyone(members, "rpc.shutdown() ;; dist.destroy_process_group()")


def test_the_deadline_names_the_missing_ranks(launch):
    url, (first, second) = local_url(), (Member(launch), Member(launch))
    assert "rank 0 is missing" in second.join(url, None, 2, 4, init_timeout=0.1).error()
    first("0")
    second.join(url, None, 2, 4)
    first.join(url, None, 0, 4, init_timeout=1.5)
    for member in first, second:
        assert member.error().endswith("missing ranks: 1, 3.")


def test_a_duplicate_name_fails_everyone(launch):
    url = local_url()
    for member in [Member(launch).join(url, "same", rank, 2) for rank in range(2)]:
        assert "duplicate name 'same'" in member.error()


def test_a_worker_that_does_not_fit_is_told_why_and_takes_no_rank(launch):
    url = local_url()
    first, second, odd = (Member(launch) for _ in range(3))
    first.join(url, "w0", 0, 2)
    assert "world size is 3 and the group's world size is 2" in odd.join(url, "x", 1, 3).error()
    assert "encrypt=False" in odd.join(url, "x", 1, 2, encrypt=False).error()
    assert "secret differs" in odd.join(url, "x", 1, 2, secret="wrong").error()
    assert "duplicate rank 0" in odd.join(url, "x", 0, 2).error()
    odd("import rpcfast._cluster.join as joining ;; joining.PROTOCOL = 99 ;; 0")
    assert "protocol version 99" in odd.join(url, "x", 1, 2).error()
    second.join(url, "w1", 1, 2).result()
    first.result()
    first.sees("w0", "w1")


def test_a_port_that_another_program_has(launch):
    with socket.create_server(("127.0.0.1", free_port())) as other:
        url = f"tcp://127.0.0.1:{other.getsockname()[1]}"
        assert "another program has the port" in Member(launch).join(url, None, 0, 2).error()


def test_a_loopback_group_listens_nowhere_else(launch):
    members = form([Member(launch), Member(launch)], f"tcp://localhost:{free_port()}")
    assert {host for each in everyone(members, "listening()") for host, _ in each} == {"127.0.0.1"}


def test_connections_are_made_on_first_use(launch):
    _, second, *_watched, last = form([Member(launch) for _ in range(5)], local_url())
    connected = "rpc._worker.lifecycle.current_agent().find('w4').link.connected"
    assert not second(connected)
    second.reaches("w4", last)
    assert second(connected)


def test_ctrl_c_ends_the_wait_for_a_group(launch):
    process = launch.script(
        f"""
        import signal, rpcfast as rpc
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for rank in 0, 1:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                rpc.init_rpc(None, None, rank, 2, rpc.Options(init_method={local_url()!r}))
            except KeyboardInterrupt:
                print("interrupted")
        """
    )
    assert process.finish().count("interrupted") == 2
