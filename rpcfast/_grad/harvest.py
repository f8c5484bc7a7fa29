"""Steers the gradients of leaves into a context, in place of their `.grad`.

Backward is torch's ordinary one, so hooks and checkpointing behave as they do locally. A hook just
before each leaf's accumulation takes the gradient for the pass that runs on this thread, which lets
many contexts share a parameter. Only DDP must see `.grad`: its parameters lend theirs to one pass.

A Harvest belongs to the thread that runs its pass. `grad_lock` guards every borrowed `.grad`.
"""

import threading
from functools import partial
from typing import Any

import torch

from rpcfast._grad.contexts import Context
from rpcfast._grad.edges import running
from rpcfast._grad.replicas import replicated_parameters
from rpcfast.errors import RpcError

grad_lock = threading.RLock()
_lent: set[int] = set()
_HOOKED, _HIDES = "rpcfast.intercept", "rpcfast.hide"


def _intercept(leaf: Any, gradients: tuple[Any, ...]) -> tuple[None] | None:
    share = running.get()
    if share is None or gradients[0] is None or id(leaf) in share.harvest.left_alone:
        return None
    share.check()
    share.harvest.add(leaf, gradients[0])
    return (None,)


def _hide(_inputs: object, _outputs: object) -> None:
    if (share := running.get()) is not None:
        share.harvest.hide()


def _own_copy(leaf: Any, gradient: Any) -> Any:
    """The engine may give one tensor, or a view, to several leaves."""
    is_dense = gradient.layout is leaf.layout is torch.strided and not leaf.is_nested
    if is_dense and gradient.stride() != leaf.stride():
        return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
    return gradient.clone()


class Harvest:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._replicated = replicated_parameters()
        self._wanted: dict[int, list[Any]] = {}
        self._borrowed: list[tuple[Any, Any]] = []
        self._shown: tuple[Any, Any] | None = None
        self.left_alone: set[int] = set()  # ids of the leaves that accumulate into `.grad`
        self.has_replicas = False

    def watch(self, accumulator: Any) -> None:
        leaf = accumulator.variable
        if id(leaf) in self.left_alone:
            return
        if (family := self._replicated.get(id(leaf))) is not None:
            self._wanted[id(family)] = family
            self.has_replicas = True
        elif _HOOKED not in accumulator.metadata:
            accumulator.register_prehook(partial(_intercept, leaf))
            accumulator.metadata[_HOOKED] = True
        if leaf._post_accumulate_grad_hooks and _HIDES not in accumulator.metadata:
            accumulator.register_hook(_hide)
            accumulator.metadata[_HIDES] = True

    def add(self, leaf: Any, gradient: Any) -> None:
        with self._context.gradients_lock:
            gradients = self._context.gradients
            earlier = gradients.get(leaf)
            if earlier is None:
                total = _own_copy(leaf, gradient)
            elif earlier.layout is torch.strided:
                total = earlier + gradient
            else:
                total = gradient + earlier
            gradients[leaf] = total
        if leaf._post_accumulate_grad_hooks:
            self.hide()
            # These run next, and expect the sum in `.grad`. `hide` follows them.
            grad_lock.acquire()
            self._shown = leaf, leaf.grad
            leaf.grad = total

    def hide(self) -> None:
        if self._shown is not None:
            (leaf, own), self._shown = self._shown, None
            total, leaf.grad = leaf.grad, own
            grad_lock.release()
            self._store(leaf, total)

    def _store(self, leaf: Any, gradient: Any) -> None:
        with self._context.gradients_lock:
            if gradient is None:
                self._context.gradients.pop(leaf, None)
            else:
                self._context.gradients[leaf] = gradient

    def borrow(self) -> None:
        """Put the context's gradients in `.grad`, for each DDP module that has been reached."""
        while self._wanted:
            family = [p for p in self._wanted.popitem()[1] if id(p) not in self.left_alone]
            with grad_lock:
                if any(id(parameter) in _lent for parameter in family):
                    raise RpcError(
                        "Two backward passes reached one DistributedDataParallel module at once. "
                        "It can average only one at a time, so let each finish before the next."
                    )
                for parameter in family:
                    self._borrowed.append((parameter, parameter.grad))
                    _lent.add(id(parameter))
                    self.left_alone.add(id(parameter))
                    earlier = self._context.gradients.get(parameter)
                    parameter.grad = None if earlier is None else earlier.clone()

    def give_back(self, averaged: bool) -> None:
        """What a failed pass left in `.grad` may not be averaged, so it is dropped."""
        self.hide()  # in case a hook raised
        while self._borrowed:
            parameter, own = self._borrowed.pop()
            with grad_lock:
                gradient, parameter.grad = parameter.grad, own
                _lent.discard(id(parameter))
            if averaged and gradient is not None:
                self._store(parameter, gradient.clone())  # it may be a view of DDP's bucket
