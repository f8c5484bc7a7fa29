"""One owner's part of a DistributedOptimizer: an ordinary optimizer, fed from a context.

One lock per process puts all steps, saves and loads in series, since several optimizers may share
a parameter.
"""

cimport cython

from rpcfast._autograd.contexts cimport Context, Contexts, current_contexts

import copy

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from rpcfast._autograd.leaf_gradients import grad_lock


cdef object WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(print).__code__
cdef object is_torch_profiling = torch.autograd._profiler_enabled
cdef object increment_version = torch.autograd.graph.increment_version


cdef object stand_in_for(parameter):
    """A tensor on the same memory, with a `.grad` and a version counter of its own.

    With the parameter's own counter, one trainer's step would fail another's backward.
    """
    plain = type(parameter) in (torch.Tensor, torch.nn.Parameter)
    if not plain or parameter.layout is not torch.strided or not parameter.is_leaf:
        return parameter
    stand_in = torch.nn.Parameter(parameter.data, parameter.requires_grad)
    stand_in.__dict__.update(parameter.__dict__)
    return stand_in


@cython.final
cdef class Shard:
    cdef object optimizer
    cdef list pairs  # of each parameter and its stand-in

    def __init__(self, optimizer_class, list groups, args, kwargs):
        stand_ins = {}
        for group in groups:
            parameters = [rref.local_value() for rref in group["params"]]
            for each in parameters:
                if not isinstance(each, torch.Tensor):
                    raise TypeError(f"An RRef to optimize holds {type(each).__name__}, no tensor")
            group["params"] = [stand_ins.setdefault(p, stand_in_for(p)) for p in parameters]
        self.pairs = list(stand_ins.items())
        is_plain = len(groups) == 1 and len(groups[0]) == 1
        self.optimizer = optimizer_class(
            groups[0]["params"] if is_plain else groups, *args, **kwargs
        )

    def step(self, context_id):
        cdef Contexts contexts = current_contexts()
        cdef Context context = contexts.open.get(context_id)
        cdef dict gradients = {} if context is None else context.gradients
        cdef list lent = [], stepped = []
        with grad_lock:
            try:
                for parameter, stand_in in self.pairs:
                    follow(stand_in, parameter)  # the module may have been moved or converted
                    lent.append((stand_in, stand_in.grad))
                    found = gradients.get(id(parameter))
                    stand_in.grad = None if found is None else found[1]
                    if found is not None:
                        stepped.append(parameter)
                step_bare(self.optimizer)
                for parameter, stand_in in self.pairs:
                    follow(parameter, stand_in)  # some optimizers assign to `.data`
            finally:
                for stand_in, own in lent:
                    stand_in.grad = own
        # With no other trainer about, a graph that still needs the old values is a mistake.
        with contexts.lock:
            if len(contexts.open) == 1:
                increment_version(stepped)

    def state_dict(self):
        with grad_lock:
            return copy.deepcopy(self.optimizer.state_dict())

    def load_state_dict(self, state, settings):
        with grad_lock:
            own = self.optimizer.state_dict()["param_groups"]
            groups = [
                {**saved, "params": group["params"]}
                for saved, group in zip(settings, own, strict=True)
            ]
            for group in groups:
                group.pop("param_names", None)  # they list the whole group, not our part of it
            self.optimizer.load_state_dict(copy.deepcopy({"state": state, "param_groups": groups}))


cdef object step_bare(optimizer):
    """torch wraps `step` for hooks and its profiler, which can cost as much as a small step."""
    step = optimizer.step
    if getattr(step, "__code__", None) is WRAPPER_CODE and not (
        _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or is_torch_profiling()
    ):
        step.__wrapped__(optimizer)
    else:
        step()


cdef int follow(follower, leader) except -1:
    if follower is not leader and follower.data_ptr() != leader.data_ptr():
        follower.data = leader.data
    return 0
