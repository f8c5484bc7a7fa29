"""One owner's part of a DistributedOptimizer: an ordinary optimizer, fed from a context.

One lock per process puts all steps, saves and loads in series, since several optimizers may share
a parameter.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import increment_version

from rpcfast._autograd.contexts import current_contexts
from rpcfast._autograd.leaf_gradients import grad_lock
from rpcfast._torch import internals

_WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(print).__code__


def _stand_in_for(parameter: Any) -> Any:
    """A tensor on the same memory, with a `.grad` and a version counter of its own.

    With the parameter's own counter, one trainer's step would fail another's backward.
    """
    plain = type(parameter) in (torch.Tensor, torch.nn.Parameter)
    if not plain or parameter.layout is not torch.strided or not parameter.is_leaf:
        return parameter
    stand_in = torch.nn.Parameter(parameter.data, parameter.requires_grad)
    stand_in.__dict__.update(parameter.__dict__)
    return stand_in


class Shard:
    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        groups: list[dict[str, Any]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        internals.require(internals.OPTIMIZER)
        stand_ins: dict[Any, Any] = {}
        for group in groups:
            parameters = [rref.local_value() for rref in group["params"]]
            for each in parameters:
                if not isinstance(each, torch.Tensor):
                    raise TypeError(f"An RRef to optimize holds {type(each).__name__}, no tensor")
            group["params"] = [stand_ins.setdefault(p, _stand_in_for(p)) for p in parameters]
        self._pairs = list(stand_ins.items())
        is_plain = len(groups) == 1 and len(groups[0]) == 1
        self._optimizer = optimizer_class(
            groups[0]["params"] if is_plain else groups, *args, **kwargs
        )

    def step(self, context_id: int) -> None:
        contexts = current_contexts()
        context = contexts.open.get(context_id)
        gradients = {} if context is None else context.gradients
        lent, stepped = [], []
        with grad_lock:
            try:
                for parameter, stand_in in self._pairs:
                    if stand_in.data_ptr() != parameter.data_ptr():  # it was moved or converted
                        stand_in.data = parameter.data
                    lent.append((stand_in, stand_in.grad))
                    found = gradients.get(id(parameter))
                    stand_in.grad = None if found is None else found[1]
                    if found is not None:
                        stepped.append(parameter)
                _step_bare(self._optimizer)
                for parameter, stand_in in self._pairs:
                    if parameter.data_ptr() != stand_in.data_ptr():  # the step assigned to `.data`
                        parameter.data = stand_in.data
            finally:
                for stand_in, own in lent:
                    stand_in.grad = own
        # With no other trainer about, a graph that still needs the old values is a mistake.
        with contexts.lock:
            if len(contexts.open) == 1:
                increment_version(stepped)

    def state_dict(self) -> dict[str, Any]:
        """A copy in host memory, which can travel without a device map."""
        with grad_lock:
            return copy.deepcopy(on_host(self._optimizer.state_dict()))

    def load_state_dict(self, state: dict[int, Any], settings: list[dict[str, Any]]) -> None:
        with grad_lock:
            groups = []
            own_groups = self._optimizer.state_dict()["param_groups"]
            for saved, own in zip(settings, own_groups, strict=True):
                group = {**saved, "params": own["params"]}
                group.pop("param_names", None)  # they list the whole group, not our part of it
                # torch moves the state to its parameters' devices, but not a setting such as `lr`.
                for key, value in group.items():
                    if torch.is_tensor(value) and torch.is_tensor(own.get(key)):
                        group[key] = value.to(own[key].device)
                groups.append(group)
            self._optimizer.load_state_dict(copy.deepcopy({"state": state, "param_groups": groups}))


def on_host(value: Any) -> Any:
    return internals.map_tensors(lambda tensor: tensor.cpu(), value)


def _step_bare(optimizer: Any) -> None:
    """torch wraps `step` for hooks and its profiler, which can cost as much as a small step."""
    step = optimizer.step
    is_wrapped = getattr(step, "__code__", None) is _WRAPPER_CODE
    if is_wrapped and not internals.has_step_hooks(optimizer) and not internals.is_profiling():
        step.__wrapped__(optimizer)
    else:
        step()
