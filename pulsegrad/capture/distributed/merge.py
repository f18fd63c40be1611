"""Joins the ranks' partial sums and compares their weights, on the worker."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

import numpy as np

from pulsegrad._util.text import some
from pulsegrad.capture.attribution.sharding import Sharding
from pulsegrad.capture.distributed import witnesses
from pulsegrad.capture.distributed.channel import Message, RankChannel
from pulsegrad.capture.distributed.comparison import Copies, compare, have_equal_shards
from pulsegrad.capture.distributed.same_data import SameData, message_of
from pulsegrad.capture.distributed.tree import PartialSum, SumTree
from pulsegrad.capture.measure.replicas import Census
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.capture.windows.totals import Batch, columns_of
from pulsegrad.records import ModelInfo, Note
from pulsegrad.window import Event, Floats, Ints

DEADLINE = 10.0
"""Seconds for which rank 0 holds a step back for another rank's part."""
_CENSUS = ("owners", "squares", "elements", "gradients")
_LOCAL = "gradient norms of a sharded model are in rank 0's run alone"
_APART = "other ranks hold different weights, so gradient and weight norms are rank 0's alone"


def _censuses(batch: Batch) -> list[Census]:
    return [census for numbers in batch.numbers.values() for census in numbers.censuses]


def _weight_squares(census: Census) -> tuple[Ints, Floats]:
    """Module places, with -1 for none, and the sum of squares that this rank counts in each."""
    places, where = np.unique(census.owners, return_inverse=True)
    return places, np.bincount(where, census.squares).astype(float)


class Follower:
    """Any rank but 0. In a large job, some also add up the sums of those below them."""

    def __init__(
        self, exchange: RankChannel, sharding: Sharding, note: Callable[[Note], None]
    ) -> None:
        self._exchange, self._sharding, self._note = exchange, sharding, note
        self._tree = SumTree(exchange, sharding.rank)

    @property
    def waiting(self) -> bool:
        """Whether something is expected from another rank."""
        return self._exchange.alive and self._tree.holds_sums

    def merge(self, batches: list[Batch], patience: float | None) -> list[Batch]:
        """Send this rank's part."""
        sharding = self._sharding
        for batch in batches:
            if self._sharding.split:
                self._note(Note("coverage", "gradients", _LOCAL))
                batch.known[:] = False
            if sharding.rank in sharding.contributors:
                self._contribute(batch)
            self._testify(_censuses(batch))
            if sharding.rank < witnesses.FIXED and (message := message_of(batch)):
                self._exchange.post(message)
        while self._exchange.inbox:
            self._tree.receive(self._exchange.inbox.popleft()[1])
        summed, everyone = [0, *sorted(sharding.contributors)], range(sharding.ranks)
        self._tree.pass_on({"gradients": summed, "weights": summed, "checksums": everyone})
        self._exchange.listening = self._tree.has_children
        return batches

    def _contribute(self, batch: Batch) -> None:
        places = np.append(batch.places, -1)
        for step, squares in zip(batch.steps, batch.squares, strict=True):
            self._tree.contribute("gradients", step, places, squares)
        for census in _censuses(batch):
            self._tree.contribute("weights", census.step, *_weight_squares(census))

    def _testify(self, censuses: list[Census]) -> None:
        rank = self._sharding.rank
        message: Message = {}
        for census in censuses:
            if rank < witnesses.FIXED or rank in self._exchange.witnesses:
                message |= {f"{field}:{census.step}": getattr(census, field) for field in _CENSUS}
            if self._sharding.ranks > witnesses.FIXED:
                checksum = np.array([witnesses.checksum(census)])
                self._tree.contribute("checksums", census.step, np.array([rank]), checksum)
        if message:
            self._exchange.post(message)

    def comparisons(self, model: ModelInfo) -> list[Event]:
        """Only rank 0 compares."""
        return []


class Leader:
    """Rank 0."""

    def __init__(
        self, exchange: RankChannel, sharding: Sharding, note: Callable[[Note], None]
    ) -> None:
        self._exchange, self._sharding, self._note = exchange, sharding, note
        self._held: deque[tuple[float, Batch]] = deque()
        self._tree, self._witnesses = SumTree(exchange, 0), witnesses.Witnesses()
        self._senders = set(range(min(sharding.ranks, witnesses.FIXED)))
        """The ranks whose censuses are waited for."""
        self._absent: set[int] = set()
        self._released = -1
        self._data = SameData(len(self._senders))
        self._patience = DEADLINE
        self._censuses: dict[int, dict[int, Census]] = {}
        self._uncompared: deque[tuple[float, int]] = deque()
        self._copies: dict[int, Copies] = {}
        self._twin: Copies | None = None
        """For a rank that began with the very same weights."""

    @property
    def waiting(self) -> bool:
        """Whether something is expected from another rank."""
        compares = self._uncompared or self._data.waiting
        return self._exchange.alive and bool(self._held or (compares and not self._absent))

    def _receive(self) -> None:
        while self._exchange.inbox:
            rank, message = self._exchange.inbox.popleft()
            self._absent.discard(rank)
            self._absent -= self._tree.receive(message)
            self._data.hear(rank, message)
            for step in {int(key.partition(":")[2]) for key in message if ":" in key}:
                census = Census(step, *(message[f"{field}:{step}"] for field in _CENSUS))
                self._censuses.setdefault(step, {})[rank] = census
                self._senders.add(rank)
        self._witnesses.examine(self._tree.sums.get("checksums", {}))
        self._exchange.witnesses = sorted(self._witnesses.called)

    def _sum(self, topic: str, step: int) -> PartialSum:
        """What has arrived of the other ranks' parts."""
        nothing = PartialSum(frozenset(), np.zeros(0, dtype=np.int64), np.zeros(0))
        return self._tree.sums.get(topic, {}).get(step, nothing)

    def merge(self, batches: list[Batch], patience: float | None) -> list[Batch]:
        """The batches that are whole, or that have waited long enough."""
        now, contributors = time.monotonic(), self._sharding.contributors
        self._patience = DEADLINE if patience is None else patience
        for batch in batches:
            self._held.append((now, batch))
            self._data.see(batch)
            for census in _censuses(batch):
                self._censuses.setdefault(census.step, {})[0] = census
                self._witnesses.add_own(census)
                self._uncompared.append((now, census.step))
        self._receive()
        ready = []
        while self._held:
            since, batch = self._held[0]
            late = contributors - self._sum("gradients", batch.steps[-1]).ranks
            if self._sharding.split:
                if late - self._absent and now - since < self._patience and self._exchange.alive:
                    break
                self._absent |= late
                self._add(batch)
            ready.append(self._held.popleft()[1])
        is_large = self._sharding.ranks > witnesses.FIXED
        expects = self._held or self._uncompared or self._data.waiting
        self._exchange.listening = bool(expects or self._absent or is_large)
        return ready

    def _add(self, batch: Batch) -> None:
        contributors = self._sharding.contributors
        for row, step in enumerate(batch.steps):
            others = self._sum("gradients", step)
            np.add.at(batch.squares[row], columns_of(batch.places, others.places), others.values)
            if missing := contributors - others.ranks:
                batch.known[row] = False
                ranks = some([str(rank) for rank in sorted(missing)])
                text = f"some steps' gradient norms are not observed: no word from rank {ranks}"
                self._note(Note("coverage", "ranks", text))
            elif numbers := batch.numbers.get(row):
                self._add_weights(numbers, batch.model_index.info)
        self._released = batch.steps[-1]
        for topic in ("gradients", "weights"):
            sums = self._tree.sums.get(topic, {})
            self._tree.sums[topic] = {s: part for s, part in sums.items() if s > self._released}

    def _add_weights(self, numbers: StepValues, model: ModelInfo) -> None:
        own = next((census for census in numbers.censuses if census.step == numbers.step), None)
        others = self._sum("weights", numbers.step)
        if own is None or not others.ranks >= self._sharding.contributors:
            return
        total = PartialSum(frozenset(), *_weight_squares(own))
        total.add(others)
        owned = total.places >= 0
        if not self._sharding.pipeline:
            owned &= np.isin(total.places, own.owners)
        names = [model.modules[place].name for place in total.places[owned].tolist()]
        numbers.scalar("weight_norm", np.sqrt(total.values.sum()))
        numbers.column("weight_norm", names, np.sqrt(total.values[owned]))

    def _find_copies(self, own: Census, others: dict[int, Census]) -> None:
        """From the censuses before the first update."""
        sharding = self._sharding
        shards = (other for rank, other in others.items() if rank in sharding.contributors)
        are_alike = any(have_equal_shards(own, other, sharding.in_pieces) for other in shards)
        never = sharding.in_pieces if are_alike else frozenset[int]()
        self._copies = {rank: Copies(own, other, never) for rank, other in others.items()}
        is_apart = not all(copies.among(own).all() for copies in self._copies.values())
        if is_apart and not sharding.split:
            self._note(Note("coverage", "gradients", _APART))
        self._twin = Copies(own, own, never)

    def comparisons(self, model: ModelInfo) -> list[Event]:
        """Events for the censuses that are complete."""
        events = self._data.events(self._patience)
        while self._uncompared:
            since, step = self._uncompared[0]
            taken = self._censuses.get(step, {})
            late = self._senders - taken.keys()
            if self._sharding.split and step > self._released:
                break
            if late - self._absent and time.monotonic() - since < self._patience:
                break
            self._absent |= late
            self._uncompared.popleft()
            self._censuses = {key: value for key, value in self._censuses.items() if key > step}
            own = taken.pop(0)
            taken = {rank: other for rank, other in taken.items() if self._sharding.may_equal(rank)}
            if step < 0:
                self._find_copies(own, taken)
                continue
            if self._twin:
                self._copies |= dict.fromkeys(self._witnesses.called, self._twin)
            if event := compare(own, taken, self._copies, model):
                events.append(event)
        return events
