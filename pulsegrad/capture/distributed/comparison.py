"""Decides for each parameter whether another rank holds a copy of it, and compares the copies."""

from __future__ import annotations

from collections.abc import Mapping, Set

import numpy as np

from pulsegrad.capture.measure.replicas import Census
from pulsegrad.records import ModelInfo
from pulsegrad.window import Bools, Event, Floats

TOLERANCE = 1e-5
"""Replicas under DDP are equal bit for bit. This allows for kernels that are not deterministic."""
_PARALLEL = 0.9999
"""Gradients that were reduced keep this cosine, even if one rank then scales its own."""
_UNRELATED = 0.99
_RESCALED = 0.01
_FEWEST_ELEMENTS = 4


def _cosines(own: Floats, other: Floats) -> Floats:
    """For each parameter. NaN where a gradient has too few elements to have a direction."""
    sizes = np.linalg.norm(own, axis=1) * np.linalg.norm(other, axis=1)
    has_direction = (np.count_nonzero(own, axis=1) >= _FEWEST_ELEMENTS) & (sizes > 0)
    return np.where(has_direction, (own * other).sum(axis=1) / np.where(sizes, sizes, 1), np.nan)


def _is_drawn(census: Census) -> Bools:
    """For each parameter, whether it holds random numbers and not a constant."""
    return np.array([len(set(row[row != 0].tolist())) > 1 for row in census.elements])


def have_equal_shards(own: Census, other: Census, in_pieces: Set[int]) -> bool:
    """Whether a rank with other shards began as this one, as when each fills its own from one seed."""
    if other.elements.shape != own.elements.shape:
        return False
    equal = (own.elements == other.elements).all(axis=1)
    return bool((equal & _is_drawn(own) & [key in in_pieces for key in own.ids]).any())


class Copies:
    """Which of rank 0's parameters one other rank holds too, as seen before the first update."""

    def __init__(self, own: Census, other: Census, never: Set[int] = frozenset()) -> None:
        """``never`` are parameters whose equal values do not show that they are copies."""
        self._known: dict[int, bool] = {}
        self.is_whole = False
        """Whether that rank began with the very same model."""
        if other.elements.shape != own.elements.shape:
            return
        equal = (own.elements == other.elements).all(axis=1) & [key not in never for key in own.ids]
        self.is_whole = bool(equal.all())
        # Shards of a bias or of a norm begin equal too, as constants. Their gradients differ.
        agree = _cosines(own.gradients, other.gradients) > _PARALLEL
        is_copy = equal & (self.is_whole | _is_drawn(own) | agree)
        self._known = dict(zip(own.ids, is_copy.tolist(), strict=True))

    def among(self, own: Census) -> Bools:
        """For each parameter of a census of rank 0's."""
        return np.array(
            [
                self._known.get(key, self.is_whole) if promised is None else promised
                for key, promised in zip(own.ids, own.promised, strict=True)
            ]
        )


def compare(
    own: Census, others: Mapping[int, Census], copies: Mapping[int, Copies], model: ModelInfo
) -> Event | None:
    """The ``replicas_compared`` event, with the modules that differ. None without any copies."""
    gaps: list[tuple[float, int, int]] = []
    unrelated = directed = compared = rescaled = 0
    for rank, other in others.items():
        if rank not in copies or other.elements.shape != own.elements.shape:
            continue
        is_copy = copies[rank].among(own)
        compared += int(is_copy.sum())
        apart = np.linalg.norm(own.elements - other.elements, axis=1)
        sizes = np.linalg.norm(own.elements, axis=1) + np.linalg.norm(other.elements, axis=1)
        differ = np.flatnonzero(is_copy & (apart > TOLERANCE * sizes / 2))
        gaps += [(float(2 * apart[i] / sizes[i]), int(own.owners[i]), rank) for i in differ]
        cosines = _cosines(own.gradients, other.gradients)[differ]
        unrelated += int((cosines < _UNRELATED).sum())
        directed += int(np.isfinite(cosines).sum())
        ours, theirs = (np.linalg.norm(c.gradients[differ], axis=1) for c in (own, other))
        rescaled += int(((cosines > _PARALLEL) & (abs(ours - theirs) > _RESCALED * ours)).sum())
    if not gaps:
        return Event(own.step, "replicas_compared", (), {}) if compared else None
    gaps.sort(reverse=True)
    names = [model.modules[place].name for _, place, _ in gaps if 0 <= place < len(model.modules)]
    gap, _, rank = gaps[0]
    data: dict[str, str | float] = {
        "difference": gap,
        "rank": rank,
        "gradients_differ": 2 * unrelated >= directed > 0,
        "gradients_rescaled": 2 * rescaled > directed,
        "began_equal": copies[rank].is_whole,
    }
    return Event(own.step, "replicas_compared", tuple(dict.fromkeys(names)), data)
