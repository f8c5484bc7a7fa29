"""Every private name of torch that rpcfast uses, and what differs between torch's versions.

Only the name of the compiler's package is elsewhere: `compiler_watch` needs it without torch.
Check this file against each new release of torch. A function that is missing raises when it is
called, so only the feature that needs it is lost.
"""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter, methodcaller
from typing import Any, NoReturn

import torch

from rpcfast.errors import RpcError

OLDEST_SUPPORTED = "2.8"
VERSION = tuple(int(number) for number in torch.__version__.split(".")[:2])

# The first version in which each feature is right. Before it, torch skips the hooks of a leaf whose
# gradient we have taken, and `increment_version` takes no list.
POST_ACCUMULATE_HOOKS = "A post-accumulate hook in a distributed backward pass", (2, 7)
OPTIMIZER = "DistributedOptimizer", (2, 5)


def require(feature: tuple[str, tuple[int, int]]) -> None:
    name, first = feature
    if first > VERSION:
        _refuse(f"{name} needs torch {first[0]}.{first[1]}")


def _refuse(need: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise RpcError(
        f"{need}, but this worker has torch {torch.__version__}. rpcfast supports "
        f"{OLDEST_SUPPORTED} and later."
    )


def _find(path: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return functools.partial(_refuse, f"This needs torch.{path}")


# Tensors

OPERATOR_TYPES = torch._ops.OpOverloadPacket, torch._ops.OpOverload
make_subclass = _find("Tensor._make_subclass")
is_zero_tensor = methodcaller("_is_zerotensor")
without_subclass_overrides = _find("_C.DisableTorchFunctionSubclass")
has_cuda_context = _find("_C._cuda_hasPrimaryContext")


def coordinates_and_values(sparse: Any) -> tuple[Any, Any]:
    """Unlike `indices` and `values`, these need no coalescing."""
    return sparse._indices(), sparse._values()


def pass_for_parameter(tensor: Any) -> None:
    """Make `isinstance` take it for a Parameter. A real one would have to be a leaf."""
    tensor._is_param = True


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the tensors inside lists, tuples and dicts."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


# Autograd

Accumulator = _find("_C._functions.AccumulateGrad")
uses_device_threads = _find("_C._is_multithreading_enabled")
use_device_threads = _find("_C._set_multithreading_enabled")
# torch.autograd.backward, less its Python layer, for roots and gradients that are already checked.
run_backward = _find("autograd.Variable._execution_engine.run_backward")
node_class_of = attrgetter("_backward_cls")
# For getattr in compiled loops, where a function around each would show in a training step.
GET_SEQUENCE_NUMBER, SET_SEQUENCE_NUMBER = "_sequence_nr", "_set_sequence_nr"
POST_ACCUMULATE_HOOK_TABLE = "_post_accumulate_grad_hooks"
version_of = attrgetter("_version")
increment_versions = _find("_C._increment_version")
SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")  # 2.8 does not


def may_be_saved(parameter: Any) -> bool:
    """False if no graph holds an optimizer's parameter, nor a view of it."""
    # It is held by Python and by its accumulator, and its storage by itself, the optimizer and us.
    _accumulator = torch.autograd.graph.get_gradient_edge(parameter)
    storage = parameter.untyped_storage()
    return parameter._use_count() > 2 or torch._C._storage_Use_Count(storage._cdata) > 3


@functools.cache
def _saved_attributes(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> Iterator[tuple[Any, Callable[[], Any]]]:
    """Each SavedTensor of a node, with a function that unpacks it and checks its version."""
    for name in _saved_attributes(type(node)):  # type: ignore[arg-type]
        found = getattr(node, name)
        listed = found if isinstance(found, tuple) else (found,)
        for saved in listed:
            if hasattr(saved, "unpack"):
                yield saved, saved.unpack
            elif len(listed) == 1:  # older versions unpack only a whole attribute
                whole = name.removeprefix("_raw").replace("_saved_tensors", "saved_tensors")
                yield saved, functools.partial(getattr, node, whole)


def stale_version(unpack: Callable[[], Any]) -> int | None:
    """The version at which a tensor was saved, if it has changed since. Only the error tells."""
    try:
        unpack()
    except RuntimeError as error:
        if (found := re.search(r"expected version (\d+)", str(error))) is None:
            raise
        return int(found[1])
    return None


def fsdp_test() -> Callable[[Any], bool] | None:
    """A function that says whether a leaf is one of FSDP's, or None if none can be."""
    if "torch.distributed.fsdp" not in sys.modules or not torch.distributed.is_initialized():
        return None
    gathered = set()
    for reference in list(torch.distributed._composable_state._module_state_mapping.values()):
        fields = getattr(reference(), "__dict__", {})
        for group in fields.get("_fsdp_param_groups") or [fields.get("_fsdp_param_group")]:
            for each in getattr(group, "fsdp_params", ()):
                gathered.add(id(getattr(each, "_unsharded_param", None)))
    return lambda leaf: id(leaf) in gathered or "_is_flat_param" in vars(leaf)


def is_initialized_module(module: Any) -> bool:
    return "_modules" in vars(module)


# Optimizers

_optimizers: Any = importlib.import_module("torch.optim.optimizer")


def has_step_hooks(optimizer: Any) -> bool:
    return bool(
        _optimizers._global_optimizer_pre_hooks
        or _optimizers._global_optimizer_post_hooks
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
    )


# Profilers

is_profiling = _find("autograd._profiler_enabled")
start_legacy_profiler = _find("autograd._enable_profiler_legacy")
stop_legacy_profiler = _find("autograd._disable_profiler_legacy")
current_backward = _find("_C._current_graph_task_id")  # -1 outside torch's engine
push_function_mode = _find("_C._push_on_torch_function_stack")
pop_function_mode = _find("_C._pop_torch_function_stack")
count_function_modes = _find("_C._len_torch_function_stack")
# Whether its profiler is known to report the scopes that are open when it stops. 2.8 does not.
REPORTS_OPEN_SCOPES = VERSION >= (2, 13)
# Where torch's own profilers find the functions that start and stop them.
KINETO_SWITCHES = "_enable_profiler", "_disable_profiler"
LEGACY_SWITCHES = "_enable_profiler_legacy", "_disable_profiler_legacy"


@functools.cache
def legacy_profiler_config(shapes: bool, memory: bool) -> Any:
    module = torch._C._profiler
    state, extra = module.ProfilerState.CPU, module._ExperimentalConfig()
    return module.ProfilerConfig(state, shapes, memory, False, False, False, extra)


def end_scope(scope: Any) -> None:
    """End one of torch's `record_function` scopes without leaving its block."""
    with torch._C.DisableTorchFunction():
        torch.ops.profiler._record_function_exit._RecordFunction(scope.record)


# torch.compile

set_frame_hook = _find("_C._dynamo.eval_frame.set_eval_frame")


def substitute_class(cls: type, traceable: Callable[..., Any]) -> None:
    """Have the compiler trace a function wherever code calls an extension class."""
    substitute = importlib.import_module("torch._dynamo").substitute_in_graph
    substitute(cls, is_embedded_type=True, skip_signature_check=True)(traceable)


# torch.distributed.rpc, as its clients use it

RPC_BINDINGS = "torch._C._distributed_rpc"
RPC_FUNCTIONS = {
    "agent": "_get_current_rpc_agent",
    "is_initialized": "_is_current_rpc_agent_set",
    "set_timeout": "_set_rpc_timeout",
    "all_gather": "_all_gather",
    "barrier": "_barrier",
    "wait_all_workers": "_wait_all_workers",
    "debug_info": "_get_debug_info",
}
