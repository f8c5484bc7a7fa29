"""Device maps. The tests that move real device memory need a GPU."""

from types import SimpleNamespace

import pytest
from support import echo

import rpcfast as rpc
from rpcfast._rpc.agent import current_agent

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def stage(device, peer, is_reply=False):
    from rpcfast._torch.codec import Codec

    tensor = SimpleNamespace(device=torch.device(device), is_cuda=False, cpu=lambda: torch.ones(1))
    payload = SimpleNamespace(peer=SimpleNamespace(name=peer), is_reply=is_reply)
    payload.per_peer = lambda make: make(payload.peer)
    return Codec(current_agent())._reduce_staged(tensor, False, payload)


def test_the_map_decides_where_a_tensor_goes_and_comes_back(cluster):
    cluster(2, device_maps={"worker1": {0: "meta"}, "worker0": {"meta": 1}})
    rebuild, arguments = stage("cuda:0", "worker1")
    assert rebuild(*arguments).is_meta
    rebuild, arguments = stage("cuda:1", "worker1", is_reply=True)
    assert rebuild(*arguments).is_meta
    for device, peer in ("cuda:1", "worker1"), ("cuda:0", "worker2"):
        with pytest.raises(rpc.RpcError, match=f"{device} cannot be sent to '{peer}'.*device map"):
            stage(device, peer)
    rebuild, arguments = stage("cuda:0", "worker1", is_reply=True)
    with pytest.raises(rpc.RpcError, match="cannot come back"):
        rebuild(*arguments)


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
