"""The batches that data loaders have just handed out, with their data set indices."""

from __future__ import annotations

import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, Subset

from pulsegrad._private import data_loader, pytorch
from pulsegrad._private.pytorch import frame_compiler, sequence_number
from pulsegrad._util.source import user_line
from pulsegrad.capture.moments.collating import sorts
from pulsegrad.capture.moments.tap import Function, Tap, Wires
from pulsegrad.capture.pause import pause
from pulsegrad.capture.tensors.nested import named_tensors

_MOST_STREAMS = 4
_FEWEST_KEPT = 3
_FEWEST_WANTED, _MOST_WANTED = 18, 66
EARLY_EPOCHS = 6
"""The start of so many epochs of each data set takes training off the fast path."""
_MOST_BYTES = 128 << 20
_MOST_TENSORS = 96
"""Each tensor that came from a worker holds a file descriptor."""


class LoadedBatch(NamedTuple):
    """One batch as a ``DataLoader`` returned it."""

    data: Any
    drawn: Any
    """What the sampler gave for it. None for an iterable data set."""
    node: int
    """The number of the next autograd node by then, which dates it among the model's calls."""
    is_sorted: bool = False
    """Whether the collate function sorts. Its rows are then not in the order of ``indices``."""

    @property
    def indices(self) -> list[int] | None:
        """Its rows' indices in the loader's data set, if they have any."""
        drawn = self.drawn.tolist() if hasattr(self.drawn, "tolist") else self.drawn
        if not isinstance(drawn, Sequence):
            return None
        items = [item.tolist() if hasattr(item, "tolist") else item for item in drawn]
        return items if all(isinstance(item, Integral) for item in items) else None

    @property
    def indices_in_order(self) -> list[int] | None:
        """The same, if its rows are known to stand in that order."""
        return None if self.is_sorted else self.indices


_new_batch = partial(tuple.__new__, LoadedBatch)
"""It takes the fields as a tuple, and runs no Python."""


@dataclass(eq=False)
class Epoch:
    """How far one pass over a loader has come. It holds no data."""

    asked: int = 0
    handed: int = 0
    """Batches."""
    trains: bool = False
    """Whether a graph was built between two of them."""
    source: str | None = None
    """The user's line that asked for the first. It is known for the early epochs."""

    @property
    def is_exhausted(self) -> bool:
        """Whether the loop has asked for a batch and got none."""
        return self.asked > self.handed


class Stream:
    """One iterator over a ``DataLoader``. That is one epoch, unless its workers persist."""

    def __init__(self, iterator: Any) -> None:
        dataset = data_loader.dataset(iterator)
        self.iterator = weakref.ref(iterator)
        self.dataset_id = id(dataset)
        self.has_indices = not isinstance(dataset, IterableDataset)
        self.batches: deque[LoadedBatch] = deque()
        """The latest few, oldest first."""
        self.reads_ahead = False
        """Whether two batches were ever taken with no training between them."""
        self.epoch = Epoch()
        self.evaluates = False
        """Set by a measurement that has seen one of its batches go to an evaluation."""
        self.workers = data_loader.workers(iterator)
        self.rows = data_loader.claimed_rows(iterator)
        """The length of the data set, if it is known."""
        if self.has_indices:
            with suppress(TypeError, NotImplementedError):
                self.rows = len(dataset)
        self.seeds_rows = _seeds_rows(dataset)
        self._sorts = sorts(data_loader.collate_function(iterator))
        sampler = data_loader.sampler(iterator)
        self.sampler_type = type(sampler).__name__ if self.has_indices else None
        is_sharded = isinstance(sampler, DistributedSampler)
        self.shuffles = isinstance(sampler, RandomSampler) or (is_sharded and sampler.shuffle)
        self.shard: tuple[int, int] | None = (
            (sampler.rank, sampler.num_replicas) if is_sharded else None
        )
        """Which of how many parts a ``DistributedSampler`` reads."""
        self.drawn: Any = None
        """Without workers, the indices of the batch that is being made."""
        self._pending: dict[int | None, Any] = {}
        """With them, those that were drawn and have not come back yet, by their task's number."""
        self._wanted = self._room = 0
        """How many batches were last asked to be kept, and how many there is room for."""
        self._latest_node: int | None = None

    def drew(self, iterator: Any, indices: Any) -> None:
        """The sampler has given the indices of a later batch."""
        if self.has_indices and self.workers:
            self._pending[data_loader.next_task(iterator)] = indices
        elif self.has_indices:
            self.drawn = indices

    def returned(self, iterator: Any, data: Any, wanted: int) -> None:
        """The loop has got a batch."""
        drawn = self._take_finished(iterator) if self.workers else self.drawn
        batches, epoch, node = self.batches, self.epoch, sequence_number()
        if node == self._latest_node:
            self.reads_ahead = True
        elif epoch.handed:
            epoch.trains = True
        epoch.handed += 1
        self.drawn, self._latest_node = None, node
        if wanted != self._wanted:
            self._room = self._room or _room_for(data)
            self._wanted = wanted
            batches = self.batches = deque(batches, min(wanted, self._room))
        batches.append(_new_batch((data, drawn, node, self._sorts)))

    def _take_finished(self, iterator: Any) -> Any:
        """The indices of the one task that the workers have just handed back."""
        unfinished = data_loader.tasks(iterator)
        done = [self._pending.pop(task) for task in list(self._pending) if task not in unfinished]
        return done[0] if len(done) == 1 else None

    def restart(self) -> None:
        """Persistent workers begin another epoch."""
        self._pending.clear()
        self.epoch = Epoch()

    def of_this_epoch(self) -> list[tuple[int, LoadedBatch]]:
        """The batches that are kept of the present epoch, each with its number from 0."""
        numbered = enumerate(self.batches, self.epoch.handed - len(self.batches))
        return [(number, batch) for number, batch in numbered if number >= 0]


def _seeds_rows(dataset: Any) -> bool:
    """Whether it sets a seed to make a row, as synthetic data sets do."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
    return code is not None and any("seed" in name for name in code.co_names)


def _room_for(data: Any) -> int:
    """How many batches like this one may be kept."""
    tensors = [tensor for _, tensor in named_tensors(data)]
    if not tensors:  # Its size is unknown.
        return _FEWEST_KEPT
    by_size = _MOST_BYTES // max(1, sum(tensor.nbytes for tensor in tensors))
    shared = sum(tensor.is_cpu and tensor.is_shared() for tensor in tensors)
    return max(_FEWEST_KEPT, min(by_size, _MOST_TENSORS // shared if shared else by_size))


class Loaders(Tap):
    """Hears of each batch from any ``DataLoader``, with workers or without, in order or not.

    Trainers read ahead, so the latest batch need not be the one that the model is given.
    """

    def __init__(self, wires: Wires) -> None:
        super().__init__(wires)
        self.wanted = _FEWEST_WANTED
        """How many batches each stream keeps, memory allowing. A step may take many at once."""
        self._streams: OrderedDict[int, Stream] = OrderedDict()
        self._steady: Stream | None = None
        """The last of those, if it has handed out a batch of its present epoch."""
        self.epochs = 0
        """How many have begun, over all loaders."""
        self._epochs_of: Counter[int] = Counter()
        if (base := pytorch.LoaderIterator) is not None:
            wires.listen(base, "_next_index", after=self._drew, quicker=self._quick_draw)
            wires.listen(base, "_reset", before=self._restarts)
            wires.listen(base, "__next__", self._asked, self._returned, self._quick_next)

    def expect(self, batches: int) -> None:
        """A step has taken so many. Trainers read a little ahead of that."""
        self.wanted = min(max(self.wanted, batches + 2), _MOST_WANTED)

    def streams(self) -> Iterator[Stream]:
        """The few that were used last, the latest first."""
        return reversed(list(self._streams.values()))

    def _stream(self, iterator: Any) -> Stream:
        stream = self._streams.get(id(iterator))
        if stream is None or stream.iterator() is not iterator:
            stream = self._streams[id(iterator)] = Stream(iterator)
            self._steady = None
            self._streams.move_to_end(id(iterator))
            if len(self._streams) > _MOST_STREAMS:
                ended = (key for key, other in self._streams.items() if other.iterator() is None)
                del self._streams[next(ended, next(iter(self._streams)))]
        return stream

    def _quick_draw(self, original: Function, listened: Function) -> Function:
        """For the indices of such a batch as ``_quick_next`` takes, if no workers make it."""

        def next_index(iterator: Any) -> Any:
            if is_dynamo_compiling():
                return original(iterator)
            stream = self._steady
            if stream is None or stream.iterator() is not iterator or stream.workers:
                return listened(iterator)
            indices = original(iterator)
            if stream.has_indices:
                stream.drawn = indices
            return indices

        return next_index

    def _quick_next(self, original: Function, listened: Function) -> Function:
        """For a further batch of the stream that gave the last one."""
        wires = self.wires

        def next_batch(iterator: Any) -> Any:
            if is_dynamo_compiling():
                return original(iterator)
            stream = self._steady
            if stream is None or stream.iterator() is not iterator:
                return listened(iterator)
            if not wires.is_on or pause.depth or frame_compiler():
                return listened(iterator)
            stream.epoch.asked += 1
            data = original(iterator)
            try:
                if stream is not self._steady:  # Its data set reads another loader.
                    self._bring_forward(stream, iterator)
                stream.returned(iterator, data, self.wanted)
            except Exception as error:
                wires.give_up(error)
            return data

        return next_batch

    def _drew(self, args: tuple[Any, ...], kwargs: Any, indices: Any, token: Any) -> None:
        self._stream(args[0]).drew(args[0], indices)

    def _asked(self, args: tuple[Any, ...], kwargs: Any) -> Stream:
        stream = self._stream(args[0])
        stream.epoch.asked += 1
        if stream.epoch.asked == 1:
            self.epochs += 1
            if len(self._epochs_of) > 256:
                self._epochs_of.clear()
            self._epochs_of[stream.dataset_id] += 1
            if self._epochs_of[stream.dataset_id] <= EARLY_EPOCHS:
                stream.epoch.source = user_line()
                self.wires.expect_changes()
        return stream

    def _restarts(self, args: tuple[Any, ...], kwargs: Any) -> None:
        self._steady = None
        self._stream(args[0]).restart()

    def _returned(
        self, args: tuple[Any, ...], kwargs: Any, data: Any, stream: Stream | None
    ) -> None:
        if stream:
            self._bring_forward(stream, args[0])
            stream.returned(args[0], data, self.wanted)

    def _bring_forward(self, stream: Stream, iterator: Any) -> None:
        if id(iterator) in self._streams:
            self._streams.move_to_end(id(iterator))
            self._steady = stream
