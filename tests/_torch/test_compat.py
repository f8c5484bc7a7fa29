"""A program written for torch's RPC, with the habits of real ones, and one first line added."""

import pytest
from support import free_port

pytest.importorskip("torch")

PROGRAM = """
    import rpcfast.compat; rpcfast.compat.install()

    import os
    import sys

    import torch
    import torch.distributed as dist
    import torch.distributed.autograd as dist_autograd
    import torch.distributed.rpc as rpc
    import torch.multiprocessing as mp
    from torch.distributed.nn import RemoteModule
    from torch.distributed.optim import DistributedOptimizer
    from torch.distributed.rpc import RRef, rpc_async
    from torch.distributed.rpc.functions import async_execution
    from torch.nn.parallel import DistributedDataParallel

    visits = []

    def visit(name):
        visits.append(name)
        return len(visits)

    @async_execution
    def later(x: int, _: RRef[int]) -> torch.futures.Future[int]:
        future = torch.futures.Future()
        rpc_async("trainer", abs, args=[x]).then(lambda done: future.set_result(done.wait()))
        return future

    def averaging_hook(state, bucket) -> torch.futures.Future[torch.Tensor]:
        visit("hook")
        done = torch.futures.Future()
        dist.all_reduce(bucket.buffer())
        done.set_result(bucket.buffer() / 2)
        return done

    def averaged(model, rank):
        with dist_autograd.context() as context_id:
            dist_autograd.backward(context_id, [model(torch.tensor([1.0 + 2 * rank]))])
            return dist_autograd.get_gradients(context_id)[model.module.weight].item()

    def train():
        assert [rpc.rpc_sync("server", visit, args=[n]) for n in "ab"] == [2, 3]
        own = torch.futures.Future()
        own.set_result(1)
        futures = [own, rpc_async("server", later, args=[-2, RRef(0)])]
        assert torch.futures.wait_all(futures) == [1, 2]
        assert [each.wait() for each in torch.futures.collect_all(futures).wait()] == [1, 2]
        far, near = RemoteModule("server/cpu", torch.nn.Linear, (4, 1)), torch.nn.Linear(4, 4)
        parameters = far.remote_parameters() + [RRef(p) for p in near.parameters()]
        optimizer, losses = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.02), []
        for _ in range(30):
            with dist_autograd.context() as context_id:
                losses.append((far(near(torch.ones(4))) - 3).square().sum())
                dist_autograd.backward(context_id, losses[-1:])
                optimizer.step(context_id)
        assert losses[-1] < losses[0] / 10

    def run(rank, group_first, init_method):
        if group_first:
            dist.init_process_group("gloo", rank=rank, world_size=2)
        options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=4)
        options.init_method = init_method
        rpc.init_rpc(["trainer", "server"][rank], rpc.BackendType.TENSORPIPE, rank, 2, options)
        if not group_first:
            dist.init_process_group("gloo", rank=rank, world_size=2)
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        model.register_comm_hook(None, averaging_hook)
        assert averaged(model, rank) == 2
        rpc.api._barrier(["trainer", "server"])
        if rank == 0:
            train()
        rpc.shutdown()
        dist.destroy_process_group()
        assert RRef.__module__.startswith("rpcfast")
        os.write(1, f"rank {rank} saw {visits}\\n".encode())

    if __name__ == "__main__":
        mp.spawn(run, args=(sys.argv[1] == "True", sys.argv[2]), nprocs=2)
"""


@pytest.mark.parametrize("group_first", [True, False])
def test_an_unedited_program_runs(launch, group_first):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    method = "env://" if group_first else f"tcp://127.0.0.1:{env['MASTER_PORT']}"
    output = launch.script(PROGRAM, group_first, method, env=env).finish(seconds=90)
    assert "rank 0 saw ['hook']" in output
    assert "rank 1 saw ['hook', 'a', 'b']" in output


def test_clients_that_were_imported_first_are_covered(launch):
    client = """if True:
        import torch
        from torch.distributed import rpc
        from torch._C._distributed_rpc import PyRRef, _is_current_rpc_agent_set

        @rpc.api._require_initialized
        def names():
            return [each.name for each in rpc._get_current_rpc_agent().get_worker_infos()]

        def is_reference(value):
            return isinstance(value, PyRRef) and isinstance(value, torch._C._distributed_rpc.PyRRef)
    """
    (launch.folder / "client.py").write_text(client)
    program = """
        import sys
        import client, torch
        from torch.distributed.rpc import RRef, TensorPipeRpcBackendOptions, init_rpc, shutdown
        import rpcfast.compat

        rpcfast.compat.install()
        rpcfast.compat.install()
        assert not client._is_current_rpc_agent_set()
        options = TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{sys.argv[1]}")
        options.set_device_map("only", {0: 1})
        init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
        assert client._is_current_rpc_agent_set() and client.is_reference(RRef(1))
        agent = client.rpc.api._get_current_rpc_agent()
        pairs = agent._get_device_map(agent.get_worker_info())
        assert pairs == {torch.device("cuda:0"): torch.device("cuda:1")}
        assert agent.get_debug_info()["num_autograd_contexts"] == "0"
        print(client.names())
        shutdown()
    """
    assert "['only']" in launch.script(program, free_port()).finish(seconds=90)
