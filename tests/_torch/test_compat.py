"""A program written for torch's RPC, with the habits of real ones, and one first line added."""

import pytest
from cases import check, names_in
from support import free_port

pytest.importorskip("torch")

PROGRAM = """
    import rpcfast.compat; rpcfast.compat.install()

    import sys

    import torch
    import torch.distributed as dist
    import torch.distributed.autograd as dist_autograd
    import torch.distributed.rpc as rpc
    import torch.multiprocessing as mp
    from cases import cases_in, report
    from torch.distributed.nn import RemoteModule
    from torch.distributed.optim import DistributedOptimizer
    from torch.distributed.rpc import RRef, rpc_async
    from torch.distributed.rpc.functions import async_execution
    from torch.nn.parallel import DistributedDataParallel

    visits = []

    def visit(name):
        visits.append(name)
        return visits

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

    def case_ddp_averages_through_its_hook():
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        model.register_comm_hook(None, averaging_hook)
        with dist_autograd.context() as context_id:
            dist_autograd.backward(context_id, [model(torch.tensor([1.0 + 2 * dist.get_rank()]))])
            assert dist_autograd.get_gradients(context_id)[model.module.weight].item() == 2
        assert visits == ["hook"]

    def case_the_names_are_rpcfasts():
        assert RRef.__module__.startswith("rpcfast")

    def case_a_function_has_the_callees_globals():
        assert rpc.rpc_sync("server", visit, args=["a"]) == ["hook", "a"]
        assert rpc.rpc_sync("server", visit, args=["b"]) == ["hook", "a", "b"]
        assert visits == ["hook"]

    def case_both_kinds_of_future_mix():
        own = torch.futures.Future()
        own.set_result(1)
        futures = [own, rpc_async("server", later, args=[-2, RRef(0)])]
        assert torch.futures.wait_all(futures) == [1, 2]
        assert [each.wait() for each in torch.futures.collect_all(futures).wait()] == [1, 2]

    def case_a_remote_module_learns():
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
        on_both, *on_the_trainer = cases_in(globals())
        report(on_both)
        rpc.api._barrier(["trainer", "server"])
        if rank == 0:
            report(*on_the_trainer)
        rpc.shutdown()
        dist.destroy_process_group()

    if __name__ == "__main__":
        mp.spawn(run, args=(sys.argv[1] == "True", sys.argv[2]), nprocs=2)
"""


@pytest.fixture(scope="module", params=["process group first", "init_rpc first"])
def unedited(launch_once, request):
    group_first = request.param == "process group first"
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    method = "env://" if group_first else f"tcp://127.0.0.1:{env['MASTER_PORT']}"
    return launch_once.script(PROGRAM, group_first, method, env=env).finish(seconds=90)


@pytest.mark.parametrize("name", names_in(PROGRAM))
def test_an_unedited_program_runs(unedited, name):
    check(unedited, name)


CLIENT = """
import torch
from torch.distributed import rpc
from torch._C._distributed_rpc import PyRRef, _is_current_rpc_agent_set

@rpc.api._require_initialized
def names():
    return [each.name for each in rpc._get_current_rpc_agent().get_worker_infos()]

def is_reference(value):
    return isinstance(value, PyRRef) and isinstance(value, torch._C._distributed_rpc.PyRRef)
"""
CLIENT_FIRST = """
    import sys
    import client, torch
    from cases import cases_in, report
    from torch.distributed.rpc import RRef, TensorPipeRpcBackendOptions, init_rpc, shutdown
    import rpcfast.compat

    rpcfast.compat.install()
    rpcfast.compat.install()
    was_set = client._is_current_rpc_agent_set()
    options = TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{sys.argv[1]}")
    options.set_device_map("only", {0: 1})
    init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
    agent = client.rpc.api._get_current_rpc_agent()

    def case_whether_there_is_an_agent():
        assert not was_set and client._is_current_rpc_agent_set()

    def case_the_class_of_a_reference():
        assert client.is_reference(RRef(1))

    def case_the_device_map():
        pairs = agent._get_device_map(agent.get_worker_info())
        assert pairs == {torch.device("cuda:0"): torch.device("cuda:1")}

    def case_the_debug_info():
        assert agent.get_debug_info()["num_autograd_contexts"] == "0"

    def case_a_function_that_requires_a_group():
        assert client.names() == ["only"]

    report(*cases_in(globals()))
    shutdown()
"""


@pytest.fixture(scope="module")
def client_first(launch_once):
    (launch_once.folder / "client.py").write_text(CLIENT)
    return launch_once.script(CLIENT_FIRST, free_port()).finish(seconds=90)


@pytest.mark.parametrize("name", names_in(CLIENT_FIRST))
def test_clients_that_were_imported_first_are_covered(client_first, name):
    check(client_first, name)
