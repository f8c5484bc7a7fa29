"""`rpcfast run --restarts`."""

import sys

import pytest


@pytest.fixture
def run(launch):
    def start(size, restarts, source):
        words = "run", "-n", size, "--restarts", restarts, launch.write(source)
        return launch.command(sys.executable, "-m", "rpcfast", *words)

    return start


def test_only_the_failed_rank_starts_again_and_an_executor_waits_for_it(run):
    job = run(2, 1, """
        import os, rpcfast as rpc

        def task(n):
            if n == 3 and os.environ["RPCFAST_RESTART_COUNT"] == "0":
                os._exit(9)
            return n

        print("starting")
        rpc.init_rpc()
        if rpc.get_worker_info().id == 0:
            with rpc.Executor(retries=1) as pool:
                print(list(pool.map(task, range(6))))
        rpc.shutdown()
    """)  # fmt: skip
    output = job.finish()
    assert "rank 1 exited with code 9; restart 1 of 1" in output
    assert [output.count(f"[rank {rank}] starting") for rank in range(2)] == [1, 2]
    assert "[0, 1, 2, 3, 4, 5]" in output


def test_ranks_that_only_serve_wait_for_a_restarted_driver(run):
    job = run(3, 1, """
        import os, rpcfast as rpc

        rpc.init_rpc()
        if rpc.get_worker_info().id == 0:
            print("servers", *(rpc.rpc_sync(rank, os.getpid) for rank in (1, 2)))
            assert os.environ["RPCFAST_RESTART_COUNT"] == "1"
        rpc.shutdown()
    """)  # fmt: skip
    assert job.expect("servers") == job.expect("[rank 0] servers")
    job.finish()


def test_pauses_grow_and_the_last_failure_stops_the_job(run):
    job = run(2, 2, "import os, time; os._exit(4) if os.environ['RANK'] == '1' else time.sleep(60)")
    output = job.finish(4)
    assert "restart 1 of 2 in 0.2 s\n" in output
    assert "restart 2 of 2 in 0.4 s\n" in output
    assert "rank 1 exited with code 4; stopping the others" in output


def test_a_rank_that_fails_after_the_group_has_ended_does_not_wait_for_it(run):
    job = run(2, 5, """
        import os, rpcfast as rpc

        rpc.init_rpc()
        rpc.shutdown()
        if os.environ["RANK"] == "1":
            os._exit(1)
    """)  # fmt: skip
    assert "restart 2" not in job.finish(1)
