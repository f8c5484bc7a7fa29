"""One owner's part of a DistributedOptimizer: an ordinary optimizer, fed from a context.

One lock per process puts all steps, saves and loads in series, since several optimizers may share
a parameter.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rpcfast._autograd import saved_parameters
from rpcfast._autograd.contexts import Context, Contexts, current_contexts
from rpcfast._autograd.graph import grad_lock
from rpcfast._code.bindings import trained_here
from rpcfast._torch import internals

_WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(print).__code__

LISTS = "params", "param_names"  # the keys of a group that are no settings

Settings = dict[str, Any]
Changes = dict[int, Settings]  # by the position of their group among this shard's


def _stand_in_for(parameter: Any) -> Any:
    """A tensor on the same memory, with a `.grad` and a version counter of its own.

    So a step leaves the parameter's `.grad` alone, and counts as exactly one version.
    """
    if not saved_parameters.is_plain(parameter) or not parameter.is_leaf:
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
        trained_here.update((id(each), each) for each in stand_ins)
        self._histories = [saved_parameters.history_of(p) for p, own in self._pairs if p is not own]
        self._members = [set(group["params"]) for group in groups]
        is_plain = len(groups) == 1 and len(groups[0]) == 1
        self._optimizer = optimizer_class(
            groups[0]["params"] if is_plain else groups, *args, **kwargs
        )

    def _groups_for(self, position: int) -> list[Settings]:
        """A function that makes the optimizer may have split the group that it was given."""
        members, groups = self._members[position], getattr(self._optimizer, "param_groups", ())
        return [group for group in groups if not members.isdisjoint(group["params"])]

    def settings(self) -> tuple[Settings, list[Settings]]:
        """Copies of the optimizer's defaults, and of the settings of each group."""
        with grad_lock:
            groups = [(self._groups_for(at) or [{}])[0] for at in range(len(self._members))]
            defaults = getattr(self._optimizer, "defaults", {})
            return copy.deepcopy(on_host((defaults, [settings_of(group) for group in groups])))

    def _apply(self, changes: Changes) -> None:
        for position, settings in changes.items():
            groups = self._groups_for(position)
            for key in settings:
                if len({repr(group.get(key)) for group in groups}) > 1:
                    raise ValueError(
                        f"optimizer_class split a group into parts that differ in {key!r}, so one "
                        "new value would erase that. Give the parts as groups in params_rref."
                    )
            for group in groups:
                group.update(_placed_like(group, copy.deepcopy(settings)))

    def step(self, context_id: int, changes: Changes) -> None:
        contexts = current_contexts()
        context = contexts.open.get(context_id)
        gradients = {} if context is None else context.gradients
        if context is not None and gradients and len(contexts.open) > 1:
            saved_parameters.wait_for_lone_passes(contexts, context)
        lent, stepped = [], []
        with grad_lock:
            if changes:
                self._apply(changes)
            try:
                for parameter, stand_in in self._pairs:
                    if stand_in.data_ptr() != parameter.data_ptr():  # it was moved or converted
                        stand_in.data = parameter.data
                    lent.append((stand_in, stand_in.grad))
                    found = gradients.get(id(parameter))
                    stand_in.grad = None if found is None else found[1]
                    if found is not None:
                        stepped.append((parameter, stand_in))
                if context is not None and len(contexts.open) > 1:
                    self._step_beside_others(contexts, context, stepped)
                else:
                    internals.increment_versions([parameter for parameter, _ in stepped])
                    _step_bare(self._optimizer)
                for parameter, stand_in in self._pairs:
                    if parameter.data_ptr() != stand_in.data_ptr():  # the step assigned to `.data`
                        parameter.data = stand_in.data
            finally:
                for stand_in, own in lent:
                    stand_in.grad = own

    def _step_beside_others(self, contexts: Contexts, context: Context, pairs: list[Any]) -> None:
        # Other code than torch's own may reach the parameters in ways that bypass the stand-ins.
        optimizer = self._optimizer
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        can_use_scratch = is_torchs and not internals.has_step_hooks(optimizer)
        step = partial(_step_bare, optimizer)
        saved_parameters.step_beside_others(contexts, context, pairs, step, can_use_scratch)

    def _gradients(self, context_id: int) -> list[Any]:
        context = current_contexts().open.get(context_id)
        gradients = {} if context is None else context.gradients
        return [found[1] for each, _ in self._pairs if (found := gradients.get(id(each)))]

    def gradient_norms(self, context_id: int, norm_type: float) -> list[Any]:
        """One tensor with the norm of each gradient, or none if there are no gradients."""
        with torch.no_grad():
            gradients = self._gradients(context_id)
            values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
            norms = [torch.linalg.vector_norm(each, norm_type) for each in values]
            return [torch.stack([n.to(norms[0].device) for n in norms]).cpu()] if norms else []

    def scale_gradients(self, context_id: int, factor: float) -> None:
        with torch.no_grad():
            for gradient in self._gradients(context_id):
                gradient.mul_(factor)

    def state_dict(self, changes: Changes) -> dict[str, Any]:
        """A copy in host memory, which can travel without a device map."""
        with grad_lock:
            self._apply(changes)
            return copy.deepcopy(on_host(self._optimizer.state_dict()))

    def load_state_dict(self, state: dict[int, Any], settings: list[dict[str, Any]]) -> None:
        with grad_lock:
            groups = []
            own_groups = self._optimizer.state_dict()["param_groups"]
            for saved, own in zip(settings, own_groups, strict=True):
                groups.append({**_placed_like(own, settings_of(saved)), "params": own["params"]})
            self._optimizer.load_state_dict(copy.deepcopy({"state": state, "param_groups": groups}))


def settings_of(group: Settings) -> Settings:
    return {key: value for key, value in group.items() if key not in LISTS}


def _placed_like(own: Settings, settings: Settings) -> Settings:
    """torch moves the state to its parameters' devices, but not a setting such as `lr`."""
    placed = dict(settings)
    for key, value in settings.items():
        if torch.is_tensor(value) and torch.is_tensor(own.get(key)):
            placed[key] = value.to(own[key].device)
    return placed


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
