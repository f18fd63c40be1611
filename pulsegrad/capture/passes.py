"""Backward passes, and which optimizer step each one's loss belongs to."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection, Sequence, Set
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pulsegrad._private.pytorch import version
from pulsegrad.capture import graph
from pulsegrad.capture.norms import is_distributed, local, on_host, scalar

if TYPE_CHECKING:
    from pulsegrad.capture.origin import Origin

_MOST_THOROUGH = 64
"""Without any optimizer step, graphs are walked whole only this many times."""


class Pass:
    """One call of backward."""

    __slots__ = ("loss", "number", "origin", "owner", "reach", "terms")

    def __init__(self, number: int, loss: float | Tensor | None, reach: Set[int]) -> None:
        self.number = number
        self.loss = loss
        """As given to backward, so still scaled."""
        self.reach = reach
        """Ids of parameters that it reaches: all, or one for each model that it reaches."""
        self.owner: object | None = None
        self.origin: Origin | None = None
        self.terms: int | None = None
        """How many values the loss averages over; None unless it is a supervised one."""


def loss_value(tensors: Sequence[Any], weights: Any) -> float | Tensor | None:
    """The quantity that this call differentiates."""
    weights = [weights] if isinstance(weights, Tensor) else weights or [None] * len(tensors)
    total: Any = None
    for tensor, weight in zip(tensors, weights, strict=False):
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.is_meta:
            return None
        if is_distributed(tensor) and not all(p.is_replicate() for p in tensor.placements):  # type: ignore[attr-defined]
            return None
        if weight is not None:
            if weight.shape != tensor.shape:
                return None
            tensor = (tensor.detach() * weight.detach()).sum(dtype=torch.float32)
        elif tensor.numel() != 1:
            return None
        total = scalar(tensor) if total is None else total + scalar(tensor)
    result: float | Tensor | None = total
    return result


class Passes:
    """The passes that no step has finished with yet."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: deque[Pass] = deque(maxlen=8192)
        self._reached: list[Tensor] = []
        self._witnesses: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Tensor], int]] = {}
        self._cleared: dict[int, int] = {}
        """For a parameter, the number of the first pass after its gradient was last cleared."""

    def begin(
        self,
        loss: float | Tensor | None,
        roots: Sequence[graph.Node],
        only: Collection[Any] | None,
        models: Sequence[Set[int]] | None,
    ) -> Pass:
        """Note a pass that is about to run.

        ``models`` has each known model's parameter ids, and lets the walk stop at the first hit
        in each. With None, the graph is walked whole.
        """
        self.count += 1
        waiting = self._waiting
        if waiting and waiting[-1].owner is not None:
            unowned = [item for item in waiting if item.owner is None]
            waiting.clear()
            waiting.extend(unowned[-_MOST_THOROUGH:])
        if waiting:
            self._notice_clearing()
        else:
            self._witnesses.clear()
            self._cleared.clear()
        found = graph.leaves(roots) if only is None else (t for t in only if isinstance(t, Tensor))
        if models is None and len(waiting) < _MOST_THOROUGH:
            self._reached = list(found)
        else:
            self._reached, left = [], list(models or ())
            for leaf in found if left else ():
                if len(rest := [ids for ids in left if id(leaf) not in ids]) < len(left):
                    self._reached.append(leaf)
                    if not (left := rest):
                        break
        waiting.append(Pass(self.count, loss, set(map(id, self._reached))))
        return waiting[-1]

    def end(self) -> None:
        """The pass has run: remember the gradients that it left."""
        for leaf in self._reached:
            if leaf.is_leaf and (grad := leaf.grad) is not None:
                self._witnesses[id(leaf)] = weakref.ref(leaf), weakref.ref(grad), version(grad)
        self._reached = []

    def add_finished(self, loss: float, leaf: Tensor, supervised: bool) -> None:
        """A pass that ran some time ago. Its gradients may have been cleared since."""
        self.begin(loss, (), [leaf], None).terms = 0 if supervised else None
        self._reached = []
        grad = torch.empty(0) if leaf.grad is None else leaf.grad
        self._witnesses[id(leaf)] = weakref.ref(leaf), weakref.ref(grad), -1

    def accept_changes(self) -> None:
        """Gradients were rescaled in place, which is not to be taken for clearing."""
        for key, (leaf, grad, _) in self._witnesses.items():
            if (tensor := grad()) is not None:
                self._witnesses[key] = leaf, grad, version(tensor)

    def _notice_clearing(self) -> None:
        for key, (leaf, grad, seen) in list(self._witnesses.items()):
            parameter = leaf()
            now = None if parameter is None else parameter.grad
            if now is None or now is not grad() or (version(now) != seen and _is_zero(now)):
                self._cleared[key] = self.count
                del self._witnesses[key]

    def _counts(self, item: Pass, ids: Set[int]) -> bool:
        """Whether its gradients are still in these parameters."""
        hits = item.reach & ids
        return bool(hits) and all(self._cleared.get(key, 0) <= item.number for key in hits)

    def pending(self, ids: Set[int], after: int) -> list[Pass]:
        """The unclaimed passes since number ``after`` whose gradients these parameters hold."""
        return [
            item
            for item in self._waiting
            if item.number > after and item.owner is None and self._counts(item, ids)
        ]

    def claim(
        self, owner: object, ids: Set[int], after: int, others: Sequence[Set[int]]
    ) -> list[Pass]:
        """The passes of a step. ``others`` are the parameters of the other known models."""
        claimed = self.pending(ids, after)
        if not claimed:
            recent = [item for item in self._waiting if item.number > after]
            # One loss may train two models. And a graph may hide the parameters: FSDP does.
            claimed = [item for item in recent if self._counts(item, ids)] or [
                item
                for item in recent
                if item.owner is None and all(map(item.reach.isdisjoint, (ids, *others)))
            ]
        for item in claimed:
            item.owner = owner
        return claimed

    def claim_latest(self, owner: object) -> list[Pass]:
        """For a model that was unknown when its first pass was walked."""
        if not self._waiting or self._waiting[-1].owner is not None:
            return []
        self._waiting[-1].owner = owner
        return [self._waiting[-1]]

    def discard(self, owner: object, after: int) -> None:
        """Passes made inside a step, such as a line search's, belong to no later one."""
        for item in reversed(self._waiting):
            if item.number <= after:
                return
            item.owner = owner


def _is_zero(grad: Tensor) -> bool:
    """On a device, a write in place is taken to be ``zero_()``: looking would mean waiting."""
    return not on_host(grad) or not local(grad).any()
