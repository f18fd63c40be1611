"""Fingerprints of batches, and the loader that a step's batch came from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pulsegrad.capture.moments.calls import ModelCall
from pulsegrad.capture.moments.loaders import Loaders, Stream
from pulsegrad.capture.tensors.elements import pick
from pulsegrad.capture.tensors.nested import named_tensors
from pulsegrad.window import Floats

_ELEMENTS = 1024
_MOST_FIELDS = 8
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_READABLE = (*INTEGERS, torch.float64, torch.float32, torch.float16, torch.bfloat16)


def _readable(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    found = [(name, t.detach()) for name, t in named if t.dtype in _READABLE and t.numel()]
    return dict(found[:_MOST_FIELDS])


def fields_of(data: Any) -> dict[str, Tensor]:
    """The first few tensors of a loader's batch."""
    return _readable(named_tensors(data))


def inputs_of(calls: Iterable[ModelCall]) -> dict[str, Tensor]:
    """The first few tensors that the model was given."""
    return _readable(
        (f"{place}.{name}" if place else name, tensor)
        for place, call in enumerate(calls)
        for name, tensor in call.tensors().items()
    )


def samples(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Enough of each to tell it from any other batch's. Defer them one by one."""
    return [pick(tensor, _ELEMENTS) for tensor in tensors]


def fingerprint(arrays: Iterable[Floats]) -> str:
    """Equal for equal samples. The data cannot be read back from it."""
    joined = b"".join(np.asarray(array, dtype=np.float64).tobytes() for array in arrays)
    return hashlib.blake2b(joined, digest_size=6).hexdigest()


def training_stream(loaders: Loaders) -> Stream | None:
    """The loader that was read last, leaving out those that feed evaluation."""
    return next((s for s in loaders.streams() if s.batches and not s.evaluates), None)
