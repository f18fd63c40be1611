"""Fingerprints of a run's first batches, to compare with other ranks' and with an earlier job's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor, nn

from pulsegrad.capture.measure.repetition import batches
from pulsegrad.capture.measure.repetition.data_place import Place, course_of, is_on_course, place_of
from pulsegrad.capture.moments.loaders import Loaders, Stream
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.tensors.deferred import StepValues, Value
from pulsegrad.capture.tensors.elements import pick
from pulsegrad.capture.tensors.norms import local
from pulsegrad.window import Floats

STEPS = 5
_MOST_WEIGHTS = 32
_SHARDING_DATA_PARALLEL = {"FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine"}


def _largest(tensors: Mapping[str, Tensor]) -> Tensor:
    return max(tensors.values(), key=Tensor.numel)


def _takes_whole(inputs: Mapping[str, Tensor], fields: Mapping[str, Tensor]) -> bool:
    """Whether the model gets all of the loader's batch. Each rank may cut out a part of its own."""
    given, loaded = _largest(inputs), _largest(fields)
    if not (given.dim() and loaded.dim()) or len(given) < len(loaded):
        return False
    is_cut_from_it = (given.dim(), given.dtype) == (loaded.dim(), loaded.dtype) and given.dim() < 4
    return not is_cut_from_it or given.numel() > loaded.numel() / 2


def _shards_only_for_data(roots: list[nn.Module]) -> bool:
    """Whether the ranks hold different parts, but each is meant to have its own data."""
    classes = {c.__name__ for root in roots for m in root.modules() for c in type(m).__mro__}
    meshes = (getattr(p, "device_mesh", None) for root in roots for p in root.parameters())
    names = {name for mesh in meshes if mesh is not None for name in mesh.mesh_dim_names or ()}
    return not classes.isdisjoint(_SHARDING_DATA_PARALLEL) and "tp" not in names


class FirstBatches(Measurement):
    """Reports ``first_batches``, and ``repeated_batches`` for a loop that ignores its loader."""

    name = "the first batches"
    when = When.EVERY_STEP
    all_ranks = True
    taps = (Loaders,)

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._prints: dict[str, list[str]] = {"inputs": [], "loaded": [], "indices": []}
        """One for each step, filled in by the worker."""
        self._first_position: tuple[object, int] | None = None
        self._places: list[Place | None] = []
        self._epochs = 0

    def finish(self, step: Step) -> None:
        if step.count <= STEPS:
            self._look(step)
        elif step.sampled or self._epochs != self.run.tap(Loaders).epochs:
            self._follow(step)

    def _place(self, step: Step, stream: Stream | None) -> Place | None:
        latest = batches.inputs_of(step.calls[-1:])
        return place_of(stream, _largest(latest) if latest else None, self.model.sharding.ranks)

    def _follow(self, step: Step) -> None:
        """Once a run has left its first course through the data, its place cannot be worked out."""
        loaders = self.run.tap(Loaders)
        self._epochs, place = loaders.epochs, self._place(step, batches.training_stream(loaders))
        if not is_on_course(self._places, step.count, place):
            step.event("data_course_left")
            self.when = When.NEVER

    def _look(self, step: Step) -> None:
        inputs = batches.inputs_of(step.calls)
        stream = batches.training_stream(self.run.tap(Loaders))
        fields = batches.fields_of(stream.batches[-1].data) if stream else {}
        if inputs:
            self._note(step, "inputs", batches.samples(inputs.values()))
        if stream and fields and (not inputs or _takes_whole(inputs, fields)):
            self._note(step, "loaded", batches.samples(fields.values()))
            labels = [t for t in fields.values() if t.dim() == 1 and t.dtype in batches.INTEGERS]
            if labels and (indices := stream.batches[-1].indices):
                self._note(step, "indices", [*batches.samples(labels), indices])
        self._first_position = self._first_position or _position(stream, inputs)
        self._places.append(self._place(step, stream))
        if step.count >= STEPS:
            self.when = When.UNLESS_ROUTINE if course_of(self._places) else When.NEVER
            self._report(step, stream, inputs, fields)

    def _note(self, step: Step, source: str, values: Sequence[Value]) -> None:
        prints = self._prints[source]
        step.deferred.defer(lambda _, *arrays: prints.append(batches.fingerprint(arrays)), *values)

    def _report(
        self,
        step: Step,
        stream: Stream | None,
        inputs: Mapping[str, Tensor],
        fields: Mapping[str, Tensor],
    ) -> None:
        facts = course_of(self._places)
        if stream and stream.shard:
            facts["shard"], facts["shards"] = stream.shard
        if (share := self._share_per_step(stream, inputs, fields)) is not None:
            facts["share_per_step"] = share
        weights = []
        if self.model.sharding.ranks > 1:
            facts["shards_for_data"] = float(_shards_only_for_data(self.model.roots))
            owned = [local(p) for root in self.model.roots for p in root.parameters()]
            owned = [p for p in owned if p.numel() and p.is_floating_point() and p.itemsize > 1]
            chosen = (
                owned[:: len(owned) // _MOST_WEIGHTS + 1] + sorted(owned, key=Tensor.numel)[-1:]
            )
            weights = [pick(p, 8) for p in chosen if not p.is_meta]
        else:
            self.run.not_applicable(step, "it takes several ranks", "same_data_on_ranks")
        shapes = {(tensor.shape, tensor.dtype) for tensor in fields.values()}
        fits = bool(inputs) and (_largest(inputs).shape, _largest(inputs).dtype) in shapes
        step.deferred.defer(partial(_conclude, self._prints, facts, fits), *weights)

    def _share_per_step(
        self, stream: Stream | None, inputs: Mapping[str, Tensor], fields: Mapping[str, Tensor]
    ) -> float | None:
        """How much of the data set one step of all ranks reads, if that can be told."""
        first, now = self._first_position, _position(stream, inputs)
        if first is None or now is None:
            return None
        if stream and first[0] is not now[0]:
            return 1 / STEPS  # An epoch has ended already.
        advance = (now[1] - first[1]) / (STEPS - 1)
        if stream:
            if not (stream.rows and fields and _largest(fields).dim()):
                return None
            return advance * len(_largest(fields)) * self.model.sharding.ranks / stream.rows
        return advance / _largest(inputs).untyped_storage().nbytes() if advance > 0 else None


def _position(stream: Stream | None, inputs: Mapping[str, Tensor]) -> tuple[object, int] | None:
    """The epoch and the count of its batches, or else how far into a larger tensor the input lies."""
    if stream:
        return stream.epoch, stream.epoch.handed
    if not inputs:
        return None
    return None, int(_largest(inputs).storage_offset()) * _largest(inputs).itemsize


def _conclude(
    prints: Mapping[str, list[str]],
    facts: dict[str, str | float],
    inputs_fit_loader: bool,
    numbers: StepValues,
    *weights: Floats,
) -> None:
    whole = {source: found for source, found in prints.items() if len(found) == STEPS}
    data = facts | {source: " ".join(found) for source, found in whole.items()}
    numbers.event("first_batches", (), data | {"weights": batches.fingerprint(weights)})
    distinct = {source: len(set(found)) for source, found in whole.items()}
    if inputs_fit_loader and (distinct.get("inputs"), distinct.get("loaded")) == (1, STEPS):
        since = numbers.step - STEPS + 1
        numbers.event("repeated_batches", (), {"how": "ignored", "since": since})
