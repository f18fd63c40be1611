"""Small, fixed samples of a tensor's elements. They use no generator of the user's."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from pulsegrad.capture.norms import local

PER_PARAMETER = 256
_ROWS, _COLUMNS = 8, 64


def _spread(size: int, most: int) -> np.ndarray:
    """Up to ``most`` places: one at random in each of as many equal stretches."""
    if size <= most:
        return np.arange(size)
    edges = np.linspace(0, size, most + 1).astype(np.int64)
    return np.random.default_rng(size).integers(edges[:-1], edges[1:])


def _on(device: torch.device, places: np.ndarray) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(places).to(device, non_blocking=True)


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
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_complex():
        tensor = local(tensor)
    return tensor.take(_places(tensor.numel(), most, tensor.device))


def pick_examples(tensor: Tensor) -> tuple[Tensor, int]:
    """The same positions of a few examples, flat, and how many examples that is."""
    rows = tensor.shape[0] if tensor.dim() else 1
    places, count = _grid(rows, tensor.numel() // rows, tensor.device)
    return tensor.take(places), count
