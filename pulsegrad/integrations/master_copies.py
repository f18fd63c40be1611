"""Optimizers that hold float32 copies of a half-precision model's weights, as Megatron's do."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pulsegrad._util.tensor_ref import TensorRef
from pulsegrad.parts import FrameworkCall, FrameworkUpdate, Integration, Piece

if TYPE_CHECKING:
    from torch import Tensor

_COMPARED = 64
"""So many elements tell whether a tensor is a copy of a parameter."""
_ROUNDING = 2.0**-7


class _Match(NamedTuple):
    """Where one of the model's parameters lies in one of the optimizer's tensors."""

    parameter: TensorRef[Tensor]
    start: int = 0
    size: int | None = None


def _begins_like(copy: Tensor, parameter: Tensor, start: int = 0) -> bool:
    """This waits for the device. It runs in an optimizer's first step only."""
    count = min(_COMPARED, parameter.numel())
    theirs = parameter.detach().reshape(-1)[:count].float().cpu()
    ours = copy.detach().reshape(-1)[start : start + count].float().cpu()
    return len(ours) == count and ours.allclose(theirs, _ROUNDING, 1e-7)


def _flattened(copy: Tensor, free: Sequence[Tensor]) -> list[_Match]:
    """The parameters that lie end to end in one flat copy, as in fairseq."""
    found, start = [], 0
    for parameter in free:
        if _begins_like(copy, parameter, start):
            found.append(_Match(TensorRef(parameter), start, parameter.numel()))
            start += parameter.numel()
    return found if start == copy.numel() else []


def _match(held: Sequence[Tensor], parameters: Sequence[Tensor]) -> dict[int, list[_Match]]:
    """By the id of each held tensor that is a copy."""
    held_ids = set(map(id, held))
    free = {id(p): p for p in parameters if id(p) not in held_ids}
    declared = {id(getattr(p, "main_param", None)): p for p in free.values()}
    own = set(map(id, parameters))
    matches: dict[int, list[_Match]] = {}
    for copy in held:
        if id(copy) in own or copy.element_size() < 4:
            continue
        alike = (p for p in free.values() if p.shape == copy.shape and _begins_like(copy, p))
        parameter = declared[id(copy)] if id(copy) in declared else next(alike, None)
        if parameter is not None:
            matches[id(copy)] = [_Match(TensorRef(parameter))]
        elif copy.dim() == 1 and (flat := _flattened(copy, list(free.values()))):
            matches[id(copy)] = flat
        for match in matches.get(id(copy), ()):
            free.pop(id(match.parameter()), None)
    return matches


class MasterCopies(Integration):
    """Pairs an optimizer's tensors with the parameters that the loss reaches.

    It goes by Megatron's ``main_param`` attribute, or else by shapes and values.
    """

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, dict[int, list[_Match]]]
        self._known = weakref.WeakKeyDictionary()

    def describe_update(self, call: FrameworkCall) -> FrameworkUpdate | None:
        optimizer, groups = call.owner, call.owner.param_groups
        held = [(p, place) for place, group in enumerate(groups) for p in group["params"]]
        if not (parameters := call.reached()) and optimizer not in self._known:
            return None
        if optimizer not in self._known:
            self._known[optimizer] = _match([tensor for tensor, _ in held], parameters)
        if not (matches := self._known[optimizer]):
            return None
        pieces = []
        for tensor, place in held:
            if id(tensor) not in matches:
                pieces.append(Piece(tensor, tensor, tensor.grad, group=place))
            for reference, start, size in matches.get(id(tensor), ()):
                grad = tensor.grad
                if grad is not None and size is not None:
                    grad = grad[start : start + size]
                if (parameter := reference()) is not None:
                    pieces.append(Piece(parameter, tensor, grad, start, size, place))
        return FrameworkUpdate(pieces, type(optimizer).__name__, groups, optimizer.state)
