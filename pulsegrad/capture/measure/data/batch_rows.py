"""Whether the rows that a data loader draws reach the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.utils.data import TensorDataset

from pulsegrad._private import data_loader
from pulsegrad._util.source import user_line
from pulsegrad.capture.moments.calls import ModelCall
from pulsegrad.capture.moments.loaders import LoadedBatch, Loaders, Stream
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.tensors.nested import named_tensors

_KIND = "batch_collapsed"
_LOOKS, _LAST_STEP = 3, 5
"""The first three steps are all sampled, so it shows whether each takes a new batch. The first one's
micro-batches cannot be told apart, so the next sample may be needed too."""


def _sizes(example: object) -> list[int]:
    """How many values each field of an example has."""
    fields = example.values() if isinstance(example, Mapping) else example
    if isinstance(example, Tensor) or not isinstance(example, Mapping | tuple):
        fields = [example]
    return [
        field.numel() if isinstance(field, Tensor) else len(field)
        for field in fields  # type: ignore[attr-defined]
        if isinstance(field, Tensor | list)
    ]


def _example_sizes(stream: Stream, indices: Sequence[int]) -> list[int]:
    """The same for the examples of a batch, if reading them runs none of the user's code."""
    dataset = data_loader.dataset(stream.iterator())
    if type(dataset) not in (list, tuple, TensorDataset):
        return []
    return [size for index in indices[:64] for size in _sizes(dataset[index])]


def _rows_lost(stream: Stream, batch: LoadedBatch, given: Tensor) -> int:
    """The batch's number of rows, if the model is given just one of them; else 0."""
    loaded = [tensor for _, tensor in named_tensors(batch.data) if tensor.dim()]
    for tensor in loaded:
        is_one_row = given.shape in (tensor.shape[1:], (1, *tensor.shape[1:]))
        if is_one_row and len(tensor) > 1 and len(tensor) not in given.shape[:1]:
            return len(tensor)
    indices = batch.indices or ()
    if len(indices) < 2 or len(given) != 1 or not any(t.shape == given.shape for t in loaded):
        return 0
    # The collator gave one row. It has lost the others unless it has joined them.
    is_one_image = given.is_floating_point() and given.dim() == 4 and len(indices) != given.shape[1]
    return len(indices) if is_one_image or given.numel() in _example_sizes(stream, indices) else 0


class BatchRows(Measurement):
    """Reports ``batch_collapsed``."""

    name = "the rows of a batch"
    taps = (Loaders,)

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._last_batch = -1
        self._streak = self._since = 0
        self._source = ""

    def model_call(self, step: Step, call: ModelCall, output: object) -> None:
        if self._streak and step.count > 1:
            self._source = user_line() or ""

    def finish(self, step: Step) -> None:
        if step.count >= _LAST_STEP:
            self.when = When.NEVER
        stream = next(self.run.tap(Loaders).streams(), None)
        tensors = [t for call in step.calls for t in call.tensors().values() if t.dim()]
        if stream is None or not stream.batches or not tensors:
            self.run.not_in_batch(step, "no batch from a DataLoader was seen", _KIND)
            return
        self.run.checked(step, _KIND)
        latest, given = stream.batches[-1], max(tensors, key=Tensor.numel)
        # A loop may take a batch's rows one by one, in one step or over several.
        is_fresh, self._last_batch = latest.node != self._last_batch, latest.node
        recent = list(stream.batches)[-3:]
        rows = max(_rows_lost(stream, batch, given) for batch in recent) if is_fresh else 0
        fits = any(t.shape == given.shape and len(t) > 1 for _, t in named_tensors(latest.data))
        if fits or not rows or len(step.calls) > 1 or step.passes >= rows:
            self._streak = 0
            return
        self._since = self._since if self._streak else step.number
        self._streak += 1
        if self._streak >= _LOOKS:
            shape = " by ".join(map(str, given.shape))
            data = {"loaded": rows, "shape": shape, "since": self._since, "source": self._source}
            step.event(_KIND, (), data)  # type: ignore[arg-type]
