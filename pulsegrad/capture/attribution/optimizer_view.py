"""Makes an update that a framework applies its own way look like a plain optimizer's.

DeepSpeed, FSDP1 and master copies update tensors that are not the model's parameters. For each
piece of a parameter there is a stand-in here: a ``Parameter`` of ours that shares the piece's memory
and gradient for the length of one update. Measurements read it as they would any parameter.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from pulsegrad._util.tensor_ref import TensorRef
from pulsegrad.capture.tensors.norms import local
from pulsegrad.parts import FrameworkUpdate, Piece


def _cut(tensor: Tensor, piece: Piece) -> Tensor:
    """The piece's elements of its holder, or of something shaped like that."""
    if piece.size is None:
        return local(tensor)
    if not piece.size:
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return tensor.detach().view(-1)[piece.start : piece.start + piece.size]


def _id_or_none(owner: nn.Module | None) -> int | None:
    return None if owner is None else id(owner)


class _ParameterKey(WeakIdRef, TensorRef[Tensor]):
    """A weak key that does not keep the parameter from being moved."""

    __slots__ = ()


class StandIns:
    """The stand-ins of a process. Each keeps its identity for as long as its parameter lives."""

    def __init__(self) -> None:
        self._made = WeakIdKeyDictionary(ref_type=_ParameterKey)

    def of(self, piece: Piece) -> Tensor:
        """The piece's stand-in, which may be empty."""
        made = self._made.get(piece.parameter)
        if made is None:
            made = self._made[piece.parameter] = {}
        key = id(piece.owner), piece.name
        if key not in made:
            made[key] = nn.Parameter(torch.empty(0, device=piece.holder.device))
        stand_in: Tensor = made[key]
        return stand_in

    def filled(self, piece: Piece) -> Tensor:
        """The stand-in, with the piece's weights and gradient. ``empty`` must follow."""
        stand_in, grad = self.of(piece), None if piece.grad is None else local(piece.grad)
        weights = _cut(piece.holder, piece)
        stand_in.requires_grad = False
        if grad is not None and (grad.dtype != weights.dtype or grad.shape != weights.shape):
            stand_in.data = grad  # torch checks a gradient against its tensor only when it is set.
        else:
            stand_in.data = weights
        stand_in.grad = grad
        stand_in.data = weights
        stand_in.requires_grad = piece.parameter.requires_grad
        return stand_in

    @staticmethod
    def empty(stand_ins: Iterable[Tensor]) -> None:
        """Let go of the framework's memory, which it may want to free."""
        nothing: dict[torch.device, Tensor] = {}
        for stand_in in stand_ins:
            if (device := stand_in.device) not in nothing:
                nothing[device] = torch.empty(0, device=device)
            stand_in.grad = None
            stand_in.data = nothing[device]


class _States(Mapping[Tensor, Mapping[str, Any]]):
    """The optimizer's state by stand-in. Entries are cut out when they are asked for."""

    def __init__(
        self, held: Sequence[Tensor], pieces: Sequence[Piece], state: Mapping[Any, Any]
    ) -> None:
        self._held, self._state = held, state
        self._pieces = dict(zip(map(id, held), pieces, strict=True))

    def __getitem__(self, tensor: Tensor) -> Mapping[str, Any]:
        piece = self._pieces.get(id(tensor))
        if piece is None or piece.holder not in self._state:
            raise KeyError("the optimizer has no state for this tensor")
        shape = piece.holder.shape
        return {
            name: _cut(value, piece)
            if isinstance(value, Tensor) and value.shape == shape
            else value
            for name, value in self._state[piece.holder].items()
        }

    def __iter__(self) -> Iterator[Tensor]:
        return (tensor for tensor in self._held if self._pieces[id(tensor)].holder in self._state)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return bool(self._state)


class OptimizerView(Optimizer):
    """Capture's picture of one framework's optimizer. It never steps.

    While it is open, its groups hold the stand-ins. Otherwise they hold the model's own parameters.
    """

    def __init__(self, source: object, stand_ins: StandIns) -> None:
        self.source = weakref.ref(source)
        """The framework's engine or optimizer."""
        self.defaults = {}
        self.update: FrameworkUpdate | None = None
        """The update under way."""
        self.stands_for: dict[int, tuple[int, int | None]] = {}
        """For the id of each stand-in, those of its parameter and of its owner if that is given."""
        self.related: frozenset[int] = frozenset()
        """The ids of the model's parameters, the holders and the stand-ins."""
        self.holders: frozenset[int] = frozenset()
        """The ids of the tensors that the real optimizer updates."""
        self.hides_gradients = False
        """Whether what happens to ``.grad`` between backward and the update says nothing."""
        self.scaler_key: int | None = None
        """What a ``GradScaler`` knows the source by."""
        self.scales_loss: bool | None = None
        """Whether the framework's loss scale is really applied, once that has been seen."""
        self.clips_inside = False
        """Whether the gradients that it shows have yet to be clipped."""
        self.reads_weights = True
        self.is_blind = False
        """Whether its stand-ins are empty in this step."""
        self.has_masters = False
        """Whether the update is applied to copies of the model's parameters."""
        self.has_copies = False
        """Whether a torch optimizer holds those copies, and the loop keeps them in step."""
        self._stand_ins = stand_ins
        self._layout: list[tuple[int, int]] = []
        self._own: list[tuple[int, TensorRef[Tensor]]] = []
        self._settings: list[dict[str, Any]] = []
        self._groups: list[dict[str, Any]] | None = None
        self._filled: list[Tensor] = []
        self._state: Mapping[Tensor, Any] = {}

    @staticmethod
    def named(name: str, source: object, stand_ins: StandIns) -> OptimizerView:
        """A view whose class has the name of the real optimizer's, which is how runs list it."""
        return _subclass(name)(source, stand_ins)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        if self._groups is not None:
            return self._groups
        groups = [{**settings, "params": []} for settings in self._settings]
        for group, reference in self._own:
            if (parameter := reference()) is not None:
                groups[group]["params"].append(parameter)
        return groups

    @property
    def state(self) -> Mapping[Tensor, Any]:  # type: ignore[override]
        return self._state

    def __repr__(self) -> str:
        return f"<view of {type(self).__name__}>"

    def take(self, update: FrameworkUpdate) -> None:
        """An update is about to be applied."""
        self.close()
        self.update, self.is_blind = update, False
        self.clips_inside, self.reads_weights = update.max_norm is not None, update.reads_weights
        self._settings = [
            {name: value for name, value in group.items() if name != "params"}
            for group in update.groups
        ]
        layout = [(id(piece.parameter), piece.group) for piece in update.pieces]
        if layout != self._layout:
            self._layout = layout
            self._learn(update.pieces)
        self.hides_gradients = update.clears_gradients or self.has_copies or not self.reads_weights

    def _learn(self, pieces: Sequence[Piece]) -> None:
        own = {id(piece.parameter): piece for piece in pieces}
        self._own = [(piece.group, TensorRef(piece.parameter)) for piece in own.values()]
        self.stands_for = {
            id(self._stand_ins.of(piece)): (id(piece.parameter), _id_or_none(piece.owner))
            for piece in pieces
        }
        holders = self.holders = frozenset(id(piece.holder) for piece in pieces)
        self.related = frozenset({*own, *holders, *self.stands_for})
        self.has_masters = not holders <= own.keys()
        self.has_copies = self.has_masters and self.scaler_key is not None

    def blind(self) -> None:
        """This step is recorded after the next has begun, when a framework's tensors are in use."""
        assert self.update is not None
        nothing = [p._replace(grad=None, start=0, size=0) for p in self.update.pieces]
        self.update = replace(self.update, pieces=nothing)
        self.reads_weights, self.is_blind = False, True

    def open(self) -> None:
        """Show the stand-ins."""
        assert self.update is not None
        pieces = self.update.pieces
        self._filled = [self._stand_ins.filled(piece) for piece in pieces]
        self._groups = [{**settings, "params": []} for settings in self._settings]
        for piece, stand_in in zip(pieces, self._filled, strict=True):
            self._groups[piece.group]["params"].append(stand_in)
        bare = [piece._replace(grad=None) for piece in pieces]
        self._state = _States(self._filled, bare, self.update.state)

    def originals(self) -> dict[int, Tensor]:
        """The model's parameter for the id of each stand-in. It must be open."""
        assert self.update is not None
        pairs = zip(self._filled, self.update.pieces, strict=True)
        return {id(stand_in): piece.parameter for stand_in, piece in pairs}

    def stand_in_ids(self, holders: bool) -> dict[int, int]:
        """By the id of a whole parameter, or of its whole holder, the id of its stand-in."""
        assert self.update is not None
        return {
            id(piece.holder if holders else piece.parameter): id(stand_in)
            for stand_in, piece in zip(self._filled, self.update.pieces, strict=True)
            if (piece.size is None if holders else not piece.name)
        }

    def drop_gradients(self) -> None:
        """They have been read. The framework may free them while it updates."""
        for stand_in in self._filled:
            stand_in.grad = None
        self.update = None

    def close(self) -> None:
        """Hold nothing of the framework's."""
        self._stand_ins.empty(self._filled)
        self._filled, self._groups, self._state, self.update = [], None, {}, None


@cache
def _subclass(name: str) -> type[OptimizerView]:
    return type(name, (OptimizerView,), {})


def related_ids(optimizer: Optimizer) -> frozenset[int]:
    """The ids of an optimizer's parameters. For a view, also of all that stands for them."""
    if isinstance(optimizer, OptimizerView):
        return optimizer.related
    return frozenset(id(p) for group in optimizer.param_groups for p in group["params"])


def real_optimizer(optimizer: Optimizer) -> Optimizer:
    """The torch optimizer behind a view, if there is one."""
    source = optimizer.source() if isinstance(optimizer, OptimizerView) else None
    return source if isinstance(source, Optimizer) else optimizer
