"""An optimizer for parameters on many workers. Replaces torch's DistributedOptimizer.

Each owner runs an ordinary optimizer over its own parameters. One lock per process puts all steps,
saves and loads in series, since several optimizers may share a parameter.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from rpcfast._api import rpc_async
from rpcfast._core import record_function
from rpcfast._future import Future
from rpcfast._grad.contexts import current_contexts
from rpcfast._grad.harvest import grad_lock
from rpcfast._rref.rref import RRef
from rpcfast._torch.carrier import gradient_carrier

__all__ = ["DistributedOptimizer"]

_Group = dict[str, Any]
_WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(print).__code__


class DistributedOptimizer:
    """Makes `optimizer_class(parameters, *args, **kwargs)` on each worker that owns parameters.

    `params_rref` holds RRefs of parameters, or groups of them as dicts with a "params" key.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[RRef[Any]] | Iterable[_Group],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not callable(optimizer_class):
            raise TypeError(f"optimizer_class must be a class, not {optimizer_class!r}")
        groups = _as_groups(params_rref)
        self._sizes = [len(group["params"]) for group in groups]
        # For each owner: the groups that it has a part in, and its parameters' overall positions.
        parts: dict[str, dict[int, _Group]] = {}
        positions: dict[str, list[int]] = {}
        members = [(n, rref) for n, group in enumerate(groups) for rref in group["params"]]
        for position, (number, rref) in enumerate(members):
            owned = parts.setdefault(rref.owner_name(), {})
            owned.setdefault(number, {**groups[number], "params": []})["params"].append(rref)
            positions.setdefault(rref.owner_name(), []).append(position)
        self._layout = [(list(parts[owner]), positions[owner]) for owner in parts]
        self._shards: list[RRef[_Shard]] = _results(
            [
                rpc_async(owner, _make_shard, (optimizer_class, [*owned.values()], args, kwargs))
                for owner, owned in parts.items()
            ]
        )

    def step(self, context_id: int) -> None:
        """Apply the context's gradients on every owner. A parameter without one is left alone."""
        current_contexts().find(context_id)
        with record_function("DistributedOptimizer.step"):
            self._on_shards("step", [(context_id,)] * len(self._shards))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, laid out as one local optimizer over all the parameters has it."""
        state: dict[Any, Any] = {}
        groups: dict[int, _Group] = {}
        parts = self._on_shards("state_dict", [()] * len(self._shards))
        for (numbers, positions), part in zip(self._layout, parts, strict=True):
            state |= {positions[index]: value for index, value in part["state"].items()}
            groups |= zip(numbers, part["param_groups"], strict=True)
        listed, start = [], 0
        for number, size in enumerate(self._sizes):
            listed.append({**groups[number], "params": list(range(start, start + size))})
            start += size
        return {"state": dict(sorted(state.items())), "param_groups": listed}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore state and settings. The parameters may have other owners than when saved."""
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError("state_dict must be a dict with 'state' and 'param_groups'")
        state, groups = state_dict["state"], state_dict["param_groups"]
        sizes = [len(group["params"]) for group in groups]
        if sizes != self._sizes:
            raise ValueError(
                f"The saved state has groups of {sizes} parameters, but this optimizer has "
                f"{self._sizes}."
            )
        keys = [key for group in groups for key in group["params"]]
        arguments = []
        for numbers, positions in self._layout:
            owned = {i: state[keys[at]] for i, at in enumerate(positions) if keys[at] in state}
            arguments.append((owned, [groups[number] for number in numbers]))
        self._on_shards("load_state_dict", arguments)

    def _on_shards(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The others work while this worker does its own part."""
        calls: list[Future[Any]] = []
        own = None
        outer = gradient_carrier.set(None)  # these calls are no part of any graph
        try:
            for shard, args in zip(self._shards, arguments, strict=True):
                if shard.is_owner():
                    calls.append(Future())
                    own = shard, args, calls[-1]
                else:
                    calls.append(shard._call_async(method, -1, args, None))
        finally:
            gradient_carrier.reset(outer)
        if own is not None:
            shard, args, call = own
            try:
                call.set_result(getattr(shard.local_value(), method)(*args))
            except Exception as error:
                call.set_exception(error)
        return _results(calls)


def _results(calls: list[Future[Any]]) -> list[Any]:
    """Raise only when every owner has finished, so that nothing changes after the error."""
    for call in calls:
        call.exception()
    return [call.value() for call in calls]


def _as_groups(given: Any) -> list[_Group]:
    if not isinstance(given, Iterable) or isinstance(given, torch.Tensor | Mapping):
        raise TypeError(f"params_rref must be a list of RRefs, not {type(given).__name__}")
    items = list(given)
    if not items or not all(isinstance(item, Mapping) for item in items):
        items = [{"params": items}]
    groups = []
    for item in items:
        members = item.get("params", ())
        members = list(members) if isinstance(members, Iterable) else [members]
        if not members:
            raise ValueError("The optimizer got an empty list of parameters.")
        for member in members:
            if not isinstance(member, RRef):
                raise TypeError(
                    f"params_rref must hold RRefs, not {type(member).__name__}. "
                    "Wrap a local parameter as RRef(parameter)."
                )
        groups.append({**item, "params": members})
    return groups


def _make_shard(*arguments: Any) -> "RRef[_Shard]":
    return RRef(_Shard(*arguments))


def _stand_in(parameter: Any) -> Any:
    """A tensor on the same memory, with a `.grad` and a version counter of its own.

    With the parameter's own counter, one trainer's step would fail another's backward.
    """
    plain = type(parameter) in (torch.Tensor, torch.nn.Parameter)
    if not plain or parameter.layout is not torch.strided or not parameter.is_leaf:
        return parameter
    stand_in = torch.nn.Parameter(parameter.data, parameter.requires_grad)
    stand_in.__dict__.update(parameter.__dict__)
    return stand_in


class _Shard:
    """One owner's optimizer."""

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        groups: list[_Group],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._stand_ins: dict[Any, Any] = {}
        for group in groups:
            parameters = [rref.local_value() for rref in group["params"]]
            for each in parameters:
                if not isinstance(each, torch.Tensor):
                    raise TypeError(f"An RRef to optimize holds {type(each).__name__}, no tensor")
            group["params"] = [self._stand_ins.setdefault(p, _stand_in(p)) for p in parameters]
        is_plain = len(groups) == 1 and len(groups[0]) == 1
        given = groups[0]["params"] if is_plain else groups
        self._optimizer = optimizer_class(given, *args, **kwargs)

    def step(self, context_id: int) -> None:
        contexts = current_contexts()
        context = contexts.open.get(context_id)
        gradients = {} if context is None else context.gradients
        pairs = self._stand_ins.items()
        with grad_lock:
            own = [stand_in.grad for stand_in in self._stand_ins.values()]
            try:
                for parameter, stand_in in pairs:
                    _follow(stand_in, parameter)  # the module may have been moved or converted
                    stand_in.grad = gradients.get(id(parameter), (None, None))[1]
                _step(self._optimizer)
                for parameter, stand_in in pairs:
                    _follow(parameter, stand_in)  # some optimizers assign to `.data`
            finally:
                for stand_in, gradient in zip(self._stand_ins.values(), own, strict=True):
                    stand_in.grad = gradient
        # With no other trainer about, a graph that still needs the old values is a mistake.
        with contexts.lock:
            if len(contexts.open) == 1:
                torch.autograd.graph.increment_version(
                    p for p in self._stand_ins if id(p) in gradients
                )

    def state_dict(self) -> dict[str, Any]:
        with grad_lock:
            return copy.deepcopy(self._optimizer.state_dict())

    def load_state_dict(self, state: dict[int, Any], settings: list[_Group]) -> None:
        with grad_lock:
            own = self._optimizer.state_dict()["param_groups"]
            groups = [
                {**saved, "params": group["params"]}
                for saved, group in zip(settings, own, strict=True)
            ]
            for group in groups:
                group.pop("param_names", None)  # they list the whole group, not our part of it
            self._optimizer.load_state_dict(copy.deepcopy({"state": state, "param_groups": groups}))


def _step(optimizer: Any) -> None:
    """torch wraps `step` for hooks and its profiler, which can cost as much as a small step."""
    step = optimizer.step
    if getattr(step, "__code__", None) is _WRAPPER_CODE and not (
        _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch.autograd._profiler_enabled()
    ):
        step.__wrapped__(optimizer)
    else:
        step()


def _follow(follower: Any, leader: Any) -> None:
    if follower is not leader and follower.data_ptr() != leader.data_ptr():
        follower.data = leader.data
