"""Small, fixed samples of a tensor's elements. They use no generator of the user's."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from pulsegrad.capture.tensors import devices
from pulsegrad.capture.tensors.deferred import gathered, tensors_in
from pulsegrad.capture.tensors.norms import ALIKE, SMALL, local, stacks

PER_PARAMETER = 256
_ROWS, _COLUMNS = 8, 64
_PLAIN = (Tensor, torch.nn.Parameter)


def _spread(size: int, most: int) -> np.ndarray:
    """Up to ``most`` places: one at random in each of as many equal stretches."""
    if size <= most:
        return np.arange(size)
    edges = np.linspace(0, size, most + 1).astype(np.int64)
    return np.random.default_rng(size).integers(edges[:-1], edges[1:])


def _on(device: torch.device, places: np.ndarray) -> Tensor:
    with torch.inference_mode(False):
        in_background = device.type not in devices.BLOCKING_COPIES
        return torch.from_numpy(places).to(device, non_blocking=in_background)


def _take(tensor: Tensor, places: Tensor) -> Tensor:
    """The elements at these places of the flattened tensor, which is not copied."""
    if tensor.is_cpu or tensor.device.type not in devices.WITHOUT_TAKE:
        return tensor.take(places)
    if tensor.is_contiguous():
        return tensor.view(-1).index_select(0, places)
    indices = []
    for size in reversed(tensor.shape):
        indices.append(places % size)
        places = places // size
    return tensor[tuple(reversed(indices))]


@lru_cache(maxsize=512)
def _places(size: int, most: int, device: torch.device) -> Tensor:
    return _on(device, _spread(size, most))


@lru_cache(maxsize=512)
def _grid(rows: int, width: int, device: torch.device) -> tuple[Tensor, int]:
    chosen = _spread(rows, _ROWS)
    places = chosen[:, None] * width + _spread(width, _ROWS * _COLUMNS // len(chosen))
    return _on(device, places.reshape(-1)), len(chosen)


def pick(tensor: Tensor, most: int = PER_PARAMETER) -> Tensor:
    """A flat copy of the same elements each time, for any tensor of this size."""
    if type(tensor) not in _PLAIN or tensor.is_complex():
        tensor = local(tensor)
    return _take(tensor, _places(tensor.numel(), most, tensor.device))


def pick_each(tensors: Sequence[Tensor]) -> list[Tensor]:
    """What ``pick`` gives for each, end to end. Small ones in a row with one shape are stacked."""
    pieces = []
    for (kind, shape, _, device), run in groupby(tensors, likeness):
        alike, size = list(run), shape.numel()
        if len(alike) >= ALIKE and shape and size <= SMALL and kind in _PLAIN:
            with suppress(RuntimeError):  # Autocast refuses to join some dtypes.
                places = _places(size, PER_PARAMETER, device)
                picked = [rows.index_select(1, places).reshape(-1) for rows in stacks(alike)]
                if not picked[0].is_complex():
                    pieces += picked
                    continue
        pieces += map(pick, alike)
    # Small tensors that outlive large ones split the holes that those leave in the C heap, so
    # keeping a few hundred through a step would add tens of megabytes to its peak.
    return tensors_in(gathered(pieces))


def pick_columns(table: Tensor, most: int) -> Tensor:
    """A copy of the same few columns each time, for any table of this width."""
    return table.index_select(1, _places(table.shape[1], most, table.device))


def likeness(tensor: Tensor) -> tuple[type, torch.Size, torch.dtype, torch.device]:
    """Equal for tensors that can be stacked."""
    return type(tensor), tensor.shape, tensor.dtype, tensor.device


def pick_examples(tensor: Tensor) -> tuple[Tensor, int]:
    """The same positions of a few examples, flat, and how many examples that is."""
    rows = tensor.shape[0] if tensor.dim() else 1
    places, count = _grid(rows, tensor.numel() // rows, tensor.device)
    return _take(tensor, places), count
