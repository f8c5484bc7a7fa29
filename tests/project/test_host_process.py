"""What the manual says of the changes to the process that hosts a worker."""

import pytest
from cases import check, names_in

PROGRAM = """
    from cases import report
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

    def case_import_changes_nothing():
        import rpcfast.autograd, rpcfast.profiler
        assert not changes(), changes()

    def case_shutdown_undoes_the_rest():
        import rpcfast as rpc
        from rpcfast import autograd
        from rpcfast.profiler import profile

        with rpc.LocalCluster(0), profile(), autograd.context() as context_id:
            x = torch.ones(1, requires_grad=True)
            autograd.backward(context_id, [rpc.rpc_sync(0, torch.sum, (x,))])
            assert "torch" in changes()
        assert not changes(), changes()

    resource.setrlimit(resource.RLIMIT_NOFILE, (512, state()["open files"][1]))
    before = state()
    report(case_import_changes_nothing, case_shutdown_undoes_the_rest)
"""


@pytest.fixture(scope="module")
def output(launch_once):
    pytest.importorskip("torch")
    return launch_once.script(PROGRAM).finish()


@pytest.mark.parametrize("name", names_in(PROGRAM))
def test_the_host_process(output, name):
    check(output, name)
