"""How a model's parameters lie across ranks, and which rank counts which of them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

import torch
from torch import Tensor, nn

from pulsegrad._private import ddp
from pulsegrad._util.distributed import in_group
from pulsegrad.capture.attribution import frameworks
from pulsegrad.parts import Placement, Replicated, Sharded, Unsupported
from pulsegrad.records import Note

_FIRST_STAGE = (
    "the loss and the gradient and weight norms cover all pipeline stages; "
    "a bad step's origin and rows are not observed, and all else is of rank 0's stages alone"
)
_OWN_SHARD = "updates and optimizer state are observed only for the modules in rank 0's shard"
_OWN_PART = (
    "gradients are averaged over some of the ranks, so the norms are those of rank 0's group"
)


def rank_and_size() -> tuple[int, int]:
    """From the process group, or else from the launcher's variables."""
    if in_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


class Sharding:
    """Which ranks hold which of one model's parameters, learned as each optimizer first steps."""

    def __init__(self) -> None:
        self.rank, self.ranks = 0, 1
        self.split = False
        """Whether rank 0 needs other ranks' partial sums."""
        self.contributors: set[int] = set()
        self.shared: set[int] = set()
        """The parameters of which this rank's part counts towards rank 0's sums."""
        self.in_pieces: set[int] = set()
        """The parameters that are divided among several ranks."""
        self.replicated = False
        """Whether a wrapper promises that all ranks hold equal weights."""
        self.peers: frozenset[int] | None = None
        """The ranks that it promises that of, if they are not all."""
        self.unsupported: str | None = None
        self.pipeline: tuple[int, ...] = ()
        """The ranks of this one's pipeline, if the model is a stage of one."""
        self.holders: set[int] = set()
        """In a pipeline, the ranks whose parts make up one copy of this stage."""
        self._has_pieces = False
        self._wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def join_pipeline(self, ranks: tuple[int, ...]) -> None:
        """The model is a stage of a pipeline over these ranks. ``add`` comes after this."""
        self.pipeline = ranks if len(ranks) > 1 else ()

    def count_on(self, ranks: Iterable[int]) -> None:
        """The parts of these ranks make up one copy of the pipeline's model."""
        self.contributors = set(ranks) - {0}

    def may_equal(self, rank: int) -> bool:
        """False for a rank whose weights are known to be no copy of this one's."""
        if self.peers is not None:
            return rank in self.peers
        return not self.pipeline

    def notes(self) -> Iterator[Note]:
        """What this layout keeps from being observed."""
        if self.unsupported:
            yield Note("coverage", "gradients", self.unsupported)
        elif self.pipeline:
            yield Note("coverage", "stages", _FIRST_STAGE)
        elif self.split and self._has_pieces:
            yield Note("coverage", "shard", _OWN_SHARD)
        elif self.peers is not None and not self.split:
            yield Note("coverage", "gradients", _OWN_PART)

    @property
    def shared_model(self) -> bool:
        """Whether the model is one that several ranks are known to train together."""
        return self.split or self.replicated or self.unsupported is not None

    @property
    def may_free_weights(self) -> bool:
        """Whether a wrapper may gather copies of weights, and free their memory again."""
        return (self.split or not self.replicated) and in_group()

    @property
    def is_uneven(self) -> bool:
        """Whether ranks may take different numbers of steps, as under DDP's ``join()``."""
        return self.ranks > 1 and any(map(ddp.allows_uneven_inputs, self._wrappers))

    @property
    def steps_together(self) -> bool:
        """Whether every rank is known to take every step of this model, by one gradient."""
        if self.is_uneven or (self.peers is not None and not self.split):
            return False
        return self.shared_model and not any(map(ddp.may_reduce_locally, self._wrappers))

    def add(
        self,
        parameters: Sequence[Tensor],
        roots: Sequence[nn.Module],
        originals: Mapping[int, Tensor],
    ) -> Set[int]:
        """Take in an optimizer's parameters. Returns the ids of those that this rank reads.

        ``originals`` has the model's own parameter for each that is a stand-in.
        """
        everything = frozenset(map(id, parameters))
        if not in_group() or torch.distributed.get_world_size() == 1:
            return everything
        self.rank, self.ranks = rank_and_size()
        wrappers = [m for root in roots for m in root.modules() if frameworks.wrapped_child(m)]
        self._wrappers.update(wrappers)
        scheme = None
        for parameter in parameters:
            placement = frameworks.placement(originals.get(id(parameter), parameter), wrappers)
            if isinstance(placement, Replicated):
                self.replicated = True
                if placement.ranks is not None and len(placement.ranks) < self.ranks:
                    self.peers = frozenset(placement.ranks)
            if isinstance(placement, Unsupported):
                scheme = placement.scheme
            if self.pipeline:
                self._add_to_stage(parameter, placement)
                continue
            holders = placement.ranks if isinstance(placement, Sharded) else (0,)
            if len(holders) > 1:
                self.split = True
                self.in_pieces.add(id(parameter))
            self.contributors.update(holders if 0 in holders else ())
            if self.rank in holders and 0 in holders:
                self.shared.add(id(parameter))
        self.contributors.discard(0)
        self._has_pieces |= bool(originals)
        if scheme:
            self.split = False
            self.unsupported = f"gradient and weight norms are not observed under {scheme}"
            return frozenset()
        return everything & self.shared if self.split else everything

    def _add_to_stage(self, parameter: Tensor, placement: Placement | None) -> None:
        """Each copy of a stage is read. Which of them is sent on is settled on the worker."""
        self.split = True
        holders = placement.ranks if isinstance(placement, Sharded) else ()
        self.holders.update(holders or [self.rank])
        # A parameter that is whole on each of a sharded stage's ranks counts on one of them.
        if self.rank in holders or (not holders and 0 in self.pipeline):
            self.shared.add(id(parameter))
