"""Joins the stages of a pipeline into one model, on the worker.

The ranks of rank 0's pipeline each describe their stage once. From then on every rank gives its
sums the places that its modules have in the whole model, so they add up as a sharded model's do.
The loss travels in two more columns.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from pulsegrad.capture.attribution.model_index import ModelIndex
from pulsegrad.capture.attribution.sharding import Sharding
from pulsegrad.capture.distributed.channel import RankChannel
from pulsegrad.capture.distributed.merge import DEADLINE, Follower, Leader
from pulsegrad.capture.windows.totals import Batch, columns_of
from pulsegrad.records import ROOT, ModelInfo, ModuleInfo, Note
from pulsegrad.window import Event, Ints

_SILENT = "a pipeline stage has not been heard from, so some steps have no loss and no norms"


def _key(rank: int) -> str:
    return f"stage/{rank}"


class _WholeModel:
    """All stages' modules. Rank 0's come first, and keep their names and places."""

    def __init__(self, stages: Sequence[dict[str, Any]]) -> None:
        self.modules: dict[str, ModuleInfo] = {}
        self.names: dict[int, dict[str, str]] = {}
        """For each rank of the pipeline, what the modules of its stages are called here."""
        for number, stage in enumerate(stages):
            infos = [ModuleInfo(**fields) for fields in stage["modules"]]
            clashes = any(info.parameters and info.name in self.modules for info in infos)
            prefix = f"stage{number}" if clashes else ""
            names = {info.name: _prefixed(prefix, info.name) for info in infos}
            for info in infos:
                adapter = info.adapter and _prefixed(prefix, info.adapter)
                renamed = replace(info, name=names[info.name], adapter=adapter)
                self.modules.setdefault(renamed.name, renamed)
            self.names |= dict.fromkeys(stage["holders"], names)
        self.order = {name: place for place, name in enumerate(self.modules)}
        trained = [self.order[name] for name, info in self.modules.items() if info.trainable]
        self.places = np.array(trained, dtype=np.int64)


def _prefixed(prefix: str, name: str) -> str:
    if not prefix:
        return name
    return prefix if name == ROOT else f"{prefix}.{name}"


class Stages:
    """Stands between a run and its ``Leader`` or ``Follower``."""

    def __init__(
        self,
        inner: Leader | Follower,
        exchange: RankChannel,
        sharding: Sharding,
        note: Callable[[Note], None],
    ) -> None:
        self._inner, self._exchange, self._sharding, self._note = inner, exchange, sharding, note
        self._whole: _WholeModel | None = None
        self._held: list[Batch] = []
        self._since: float | None = None
        self._index: tuple[ModelIndex, ModelIndex, Ints] | None = None
        """This rank's latest index, that of the whole model, and the places of one in the other."""
        exchange.ask_for(_key(0))

    @property
    def waiting(self) -> bool:
        """Whether something is expected from another rank."""
        return (bool(self._held) and self._exchange.alive) or self._inner.waiting

    def comparisons(self, model: ModelInfo) -> list[Event]:
        """See ``Leader``."""
        return self._inner.comparisons(model)

    def merge(self, batches: list[Batch], patience: float | None) -> list[Batch]:
        """The batches that are whole, or that have waited long enough."""
        self._held += batches
        if self._held and self._since is None:
            self._since = time.monotonic()
            self._describe(self._held[0].model_index.info)
        self._whole = self._whole or self._assemble()
        if self._whole is None:
            return self._give_up_after(DEADLINE if patience is None else patience)
        held, self._held = self._held, []
        for batch in held:
            self._widen(batch, self._whole)
        ready = self._inner.merge(held, patience)
        for batch in ready:
            _take_loss(batch)
        return ready

    def _describe(self, model: ModelInfo) -> None:
        sharding = self._sharding
        if 0 in sharding.pipeline:
            stage = {
                "pipeline": sharding.pipeline,
                "holders": sorted(sharding.holders),
                "modules": [asdict(info) for info in model.modules],
            }
            self._exchange.publish(_key(sharding.rank), json.dumps(stage))

    def _assemble(self) -> _WholeModel | None:
        board = self._exchange.board
        if _key(0) not in board:
            return None
        ranks = [0, *(rank for rank in json.loads(board[_key(0)])["pipeline"] if rank)]
        for rank in ranks:
            self._exchange.ask_for(_key(rank))
        if not all(_key(rank) in board for rank in ranks):
            return None
        whole = _WholeModel([json.loads(board[_key(rank)]) for rank in ranks])
        self._sharding.count_on(whole.names)
        return whole

    def _give_up_after(self, seconds: float) -> list[Batch]:
        is_early = self._since is None or time.monotonic() - self._since < seconds
        if not self._held or (is_early and self._exchange.alive):
            return []
        self._note(Note("coverage", "ranks", _SILENT))
        held, self._held = self._held, []
        for batch in held:
            batch.known[:] = False
        return held

    def _widen(self, batch: Batch, whole: _WholeModel) -> None:
        own = batch.model_index
        if self._index is None or self._index[0] is not own:
            names = whole.names.get(self._sharding.rank, {})
            found = [whole.order.get(names.get(info.name, ""), -1) for info in own.info.modules]
            self._index = own, own.as_part_of(whole.modules.values()), np.array([*found, -1])
        _, index, place_of = self._index
        places = np.append(whole.places, [len(whole.order), len(whole.order) + 1])
        squares = np.zeros((len(batch.steps), len(places) + 1))
        columns = columns_of(places, place_of[np.append(batch.places, -1)])
        np.add.at(squares.T, columns, batch.squares.T)
        for row, values in enumerate(batch.scalars):
            if "loss" in values and 0 in self._sharding.pipeline:
                squares[row, -3:-1] = values["loss"], 1.0
        for numbers in batch.numbers.values():
            numbers.censuses = [replace(c, owners=place_of[c.owners]) for c in numbers.censuses]
        batch.model_index, batch.places, batch.squares = index, places, squares


def _take_loss(batch: Batch) -> None:
    """Give the steps the loss that came in the extra columns, and drop those."""
    for values, (loss, count) in zip(batch.scalars, batch.squares[:, -3:-1].tolist(), strict=True):
        if count:
            values["loss"] = loss
    batch.places, batch.squares = batch.places[:-2], np.delete(batch.squares, [-3, -2], axis=1)
    batch.seen = np.ones(batch.squares.shape, dtype=np.bool_)
