"""Device maps. The tests that move real device memory need a GPU."""

import sys
from types import SimpleNamespace

import pytest
from support import echo

import rpcfast as rpc
from rpcfast import autograd
from rpcfast._rpc.agent import current_agent

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def stage(device, peer, is_reply=False, keeps_devices=False):
    from rpcfast._torch.codec import TensorCodec

    tensor = SimpleNamespace(device=torch.device(device), is_cuda=True, cpu=lambda: torch.ones(1))
    payload = SimpleNamespace(peer=SimpleNamespace(name=peer), is_reply=is_reply)
    payload.per_peer = lambda make: make(payload.peer)
    rebuild, arguments = TensorCodec(current_agent(), keeps_devices)._reduce_staged(
        tensor, False, payload
    )
    return rebuild(torch.ones(1), *arguments[1:])


def test_the_map_decides_where_a_tensor_goes_and_comes_back(cluster):
    cluster(2, device_maps={"worker1": {0: "meta"}, "worker0": {"meta": 1}})
    assert stage("cuda:0", "worker1").is_meta
    assert stage("cuda:1", "worker1", is_reply=True).is_meta
    for device, peer in ("cuda:1", "worker1"), ("cuda:0", "worker2"):
        with pytest.raises(rpc.RpcError, match=f"{device} cannot be sent to '{peer}'.*device map"):
            stage(device, peer)
    with pytest.raises(rpc.RpcError, match="cannot come back"):
        stage("cuda:0", "worker1", is_reply=True)


def test_sending_does_not_wait_for_the_whole_device(cluster, monkeypatch):
    cluster(device_maps={"worker1": {0: "meta"}})
    waits = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", waits.append)
    assert stage("cuda:0", "worker1").is_meta and not waits
    for is_reply in False, True:  # as for an Executor's own processes
        assert stage("meta", "worker2", is_reply, keeps_devices=True).is_meta


def devices_of(tensors):
    return [str(each.device) for each in tensors]


def test_a_map_may_name_the_cpu(cluster):
    cluster(3, device_maps={"worker1": {"cpu": "meta"}, "worker2": {"meta": "cpu"}})
    sent = [torch.ones(2), torch.ones(50_000), torch.nn.Parameter(torch.ones(1))]
    assert rpc.rpc_sync(1, devices_of, (sent,)) == ["meta"] * 3
    assert rpc.rpc_sync(1, torch.ones, (1,)).is_cpu
    assert rpc.rpc_sync(2, devices_of, (sent,)) == ["cpu"] * 3
    assert rpc.rpc_sync(2, torch.ones, (1,)).is_meta
    assert rpc.remote(2, torch.ones, (1,)).to_here().is_meta
    assert rpc.rpc_sync(3, devices_of, (sent,)) == ["cpu"] * 3
    with autograd.context():
        assert rpc.rpc_sync(1, devices_of, ([torch.ones(1, requires_grad=True)],)) == ["meta"]


def test_only_devices_in_use_are_waited_for_and_no_allocator_is_asked(monkeypatch):
    from rpcfast._torch import internals
    from rpcfast._torch.lazy_codec import finish_device_work

    waited = []
    cuda = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 3)
    cuda.current_stream = lambda n: SimpleNamespace(synchronize=lambda: waited.append(n))
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setattr(internals, "has_cuda_context", lambda n: n != 1)
    finish_device_work()
    assert waited == [0, 2]


def test_checkpoints_need_no_map(cluster):
    """The state holds tensors that, like a GPU's, cannot travel until they are on the CPU."""
    from rpcfast.nn import RemoteModule
    from rpcfast.optim import DistributedOptimizer

    class OnDevice(torch.Tensor):
        def cpu(self):
            return self.as_subclass(torch.Tensor)

        def __reduce_ex__(self, protocol):
            raise rpc.RpcError("no device map covers it")

    def make_module():
        module = torch.nn.Linear(1, 1, bias=False)
        module.register_buffer("count", torch.ones(1).as_subclass(OnDevice))
        return module

    def make_optimizer(parameters):
        optimizer = torch.optim.SGD(parameters, lr=1)
        optimizer.state[parameters[0]]["sum"] = torch.ones(1).as_subclass(OnDevice)
        return optimizer

    cluster()
    module = RemoteModule("worker1", make_module)
    optimizer = DistributedOptimizer(make_optimizer, module.remote_parameters())
    weights, state = module.remote_state_dict(), optimizer.state_dict()
    assert weights["count"].item() == state["state"][0]["sum"].item() == 1
    weights["count"] = state["state"][0]["sum"] = torch.zeros(1).as_subclass(OnDevice)
    assert module.load_remote_state_dict(weights).missing_keys == []
    optimizer.load_state_dict(state)
    assert module.remote_state_dict()["count"].item() == 0
    assert optimizer.state_dict()["state"][0]["sum"].item() == 0


def slowly_made(size):
    tensor = torch.zeros(size, device="cuda")
    torch.cuda._sleep(200_000_000)
    return tensor.add_(1)


def made_on_a_side_stream(size):
    with torch.cuda.stream(torch.cuda.Stream()):
        return rpc.RRef(slowly_made(size))


@needs_gpu
def test_cuda_tensors_follow_their_streams(cluster):
    cluster(device_maps={"worker1": {0: 0}})
    with torch.cuda.stream(torch.cuda.Stream()):
        returned = rpc.rpc_sync(1, echo, (slowly_made(1000),))
    assert (returned.device.type, returned.sum().item()) == ("cuda", 1000)
    assert rpc.remote(1, slowly_made, (1000,)).to_here().sum().item() == 1000
    assert rpc.rpc_sync(1, made_on_a_side_stream, (1000,)).to_here().sum().item() == 1000


@needs_gpu
def test_a_cuda_tensor_without_a_map_is_refused(cluster):
    cluster()
    with pytest.raises(rpc.RpcError, match="device map"):
        rpc.rpc_sync(1, echo, (torch.ones(1, device="cuda"),))


@needs_gpu
def test_a_tensor_keeps_its_device_in_an_executors_own_processes():
    with rpc.Executor(1) as pool:
        tensor = torch.ones(2, device="cuda:0")
        assert pool.submit(devices_of, [tensor]).result() == ["cuda:0"]
        assert devices_of(pool.map(torch.neg, [tensor] * 20)) == ["cuda:0"] * 20
