"""Steers the gradients of leaves into a context, in place of their `.grad`.

Backward is torch's ordinary one, so hooks and checkpointing behave as they do locally. A hook just
before each leaf's accumulation takes the gradient for the pass that runs on this thread, which lets
many contexts share a parameter. Only DDP must see `.grad`: its parameters lend theirs to one pass.

A LeafGradients belongs to the thread that runs its pass. `grad_lock` guards every borrowed `.grad`.
"""

cimport cython
from cpython.contextvars cimport get_value

from rpcfast._autograd.contexts cimport Context
from rpcfast._autograd.edges cimport running

import threading
from functools import partial

import torch

from rpcfast._autograd.ddp import replicated_parameters
from rpcfast._torch import internals
from rpcfast.errors import RpcError

grad_lock = threading.RLock()

cdef set lent = set()
cdef object strided = torch.strided
cdef str HOOK_TABLE = internals.POST_ACCUMULATE_HOOK_TABLE
cdef str HOOKED = "rpcfast.intercept"
cdef str HIDES = "rpcfast.hide"


def _intercept(leaf, tuple gradients):
    local_pass = get_value(running)
    if local_pass is None or gradients[0] is None:
        return None
    cdef LeafGradients leaf_gradients = local_pass.leaf_gradients
    if leaf_gradients.left_alone and id(leaf) in leaf_gradients.left_alone:
        return None
    local_pass.check()
    leaf_gradients.add(leaf, gradients[0])
    return (None,)


def _hide(_inputs, _outputs):
    if (local_pass := get_value(running)) is not None:
        (<LeafGradients?>local_pass.leaf_gradients).hide()


cdef object own_copy(leaf, gradient):
    """The engine may give one tensor, or a view, to several leaves."""
    is_dense = gradient.layout is strided and leaf.layout is strided and not leaf.is_nested
    if is_dense and gradient.stride() != leaf.stride():
        return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
    return gradient.clone()


@cython.final
cdef class LeafGradients:
    def __init__(self, Context context not None):
        self.context = context
        self.replicated = replicated_parameters()
        self.wanted, self.borrowed, self.unhooked, self.left_alone = {}, [], [], set()

    cdef int watch(self, accumulator) except -1:
        """Note a leaf that the pass reaches. `hook` must follow before the engine gets there."""
        leaf = accumulator.variable
        if self.left_alone and id(leaf) in self.left_alone:
            return 0
        family = self.replicated.get(id(leaf)) if self.replicated else None
        if family is not None:
            self.wanted[id(family)] = family
            self.has_replicas = True
        self.unhooked.append((accumulator, leaf, family is None))
        return 0

    cdef int hook(self) except -1:
        while self.unhooked:
            accumulator, leaf, intercepts = <tuple>self.unhooked.pop()
            marks = accumulator.metadata
            if intercepts and HOOKED not in marks:
                accumulator.register_prehook(partial(_intercept, leaf))
                marks[HOOKED] = True
            if getattr(leaf, HOOK_TABLE, None) and HIDES not in marks:
                if intercepts:
                    internals.require(internals.POST_ACCUMULATE_HOOKS)
                accumulator.register_hook(_hide)
                marks[HIDES] = True
        return 0

    cdef int add(self, leaf, gradient) except -1:
        key = id(leaf)
        with self.context.gradients_lock:
            gradients = self.context.gradients
            earlier = gradients.get(key)
            if earlier is None:
                total = own_copy(leaf, gradient)
            elif earlier[1].layout is strided:
                total = earlier[1] + gradient
            else:
                total = gradient + earlier[1]
            gradients[key] = leaf, total
        if getattr(leaf, HOOK_TABLE, None):
            self.hide()
            # These run next, and expect the sum in `.grad`. `hide` follows them.
            grad_lock.acquire()
            self.shown = leaf, leaf.grad
            leaf.grad = total
        return 0

    cdef int hide(self) except -1:
        if self.shown is not None:
            (leaf, own), self.shown = self.shown, None
            total, leaf.grad = leaf.grad, own
            grad_lock.release()
            self.store(leaf, total)
        return 0

    cdef int store(self, leaf, gradient) except -1:
        with self.context.gradients_lock:
            if gradient is None:
                self.context.gradients.pop(id(leaf), None)
            else:
                self.context.gradients[id(leaf)] = leaf, gradient
        return 0

    cdef int borrow(self) except -1:
        """Put the context's gradients in `.grad`, for each DDP module that has been reached."""
        while self.wanted:
            family = [p for p in self.wanted.popitem()[1] if id(p) not in self.left_alone]
            with grad_lock:
                if not lent.isdisjoint(map(id, family)):
                    raise RpcError(
                        "Two backward passes reached one DistributedDataParallel module at once. "
                        "It can average only one at a time, so let each finish before the next."
                    )
                for parameter in family:
                    self.borrowed.append((parameter, parameter.grad))
                    lent.add(id(parameter))
                    self.left_alone.add(id(parameter))
                    earlier = self.context.gradients.get(id(parameter))
                    parameter.grad = None if earlier is None else earlier[1].clone()
        return 0

    cdef int give_back(self, bint averaged) except -1:
        """What a failed pass left in `.grad` may not be averaged, so it is dropped."""
        self.hide()  # in case a hook raised
        while self.borrowed:
            parameter, own = self.borrowed.pop()
            with grad_lock:
                gradient, parameter.grad = parameter.grad, own
                lent.discard(id(parameter))
            if averaged and gradient is not None:
                self.store(parameter, gradient.clone())  # it may be a view of DDP's bucket
        return 0
