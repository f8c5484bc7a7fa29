"""What the manual says of the changes to the process that hosts a worker."""

import pytest


def test_import_changes_nothing_and_shutdown_undoes_the_rest(launch):
    pytest.importorskip("torch")
    program = """
        import gc, logging, os, resource, signal, sys, torch

        def state():
            ddp = torch.nn.parallel.DistributedDataParallel
            return {
                "import hooks": list(sys.meta_path),
                "collector": (list(gc.callbacks), gc.get_threshold(), gc.isenabled()),
                "logging": (logging.Logger.callHandlers, logging.root.level),
                "signals": [signal.getsignal(each) for each in signal.valid_signals()],
                "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
                "interpreter": (sys.getswitchinterval(), sys.gettrace(), list(sys.path)),
                "environment": dict(os.environ),
                "torch": (ddp.__init__, ddp.__setstate__, torch.autograd.profiler._enable_profiler),
            }

        def changes():
            return [name for name, value in state().items() if value != before[name]]

        resource.setrlimit(resource.RLIMIT_NOFILE, (512, state()["open files"][1]))
        before = state()
        import rpcfast as rpc
        from rpcfast import autograd
        from rpcfast.profiler import profile

        print(changes())
        with rpc.LocalCluster(0), profile(), autograd.context() as context_id:
            x = torch.ones(1, requires_grad=True)
            autograd.backward(context_id, [rpc.rpc_sync(0, torch.sum, (x,))])
            assert "torch" in changes()
        print(changes())
    """
    assert launch.script(program).finish() == "[]\n[]\n"
