"""How far into its data a run reads, for a job that goes through that data in order."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from pulsegrad.capture.moments.loaders import Stream

_TRAINING_PART = 0.5
"""The rest of a tensor that batches are cut from may be held out."""


class Place(NamedTuple):
    """Where one step's latest batch lies."""

    measure: str
    """What is counted, with the size of the whole. Only places of one measure compare."""
    reached: int
    whole: int
    limit: float = 1.0
    """The share of the whole up to which a loop surely does not start over."""


def _place_in_storage(given: Tensor) -> Place | None:
    try:
        # Rows that lie far apart are cut from parallel streams, so their offset is no place.
        if given.dim() and len(given) * given.stride(0) > 2 * given.numel():
            return None
        size = given.untyped_storage().nbytes() // given.itemsize
    except RuntimeError:  # Not every kind of tensor shows its storage.
        return None
    return Place(f"slices of {size}", int(given.storage_offset()), size, _TRAINING_PART)


def place_of(stream: Stream | None, given: Tensor | None, ranks: int) -> Place | None:
    """By a loader's indices or its count of batches, or by where a slice lies in its tensor."""
    if stream is None:
        return None if given is None else _place_in_storage(given)
    indices = stream.batches[-1].indices
    if not (indices and stream.rows):
        return None
    if len(indices) > 2 and strides_of(indices) in ({1}, {ranks}):
        return Place(f"indices of {stream.rows}", indices[0], stream.rows)
    handed = stream.epoch.handed * len(indices) * ranks
    return Place(f"rows of {stream.rows}", handed, stream.rows)


def strides_of(numbers: Sequence[int]) -> set[int]:
    """The differences between neighbours."""
    return {later - earlier for earlier, later in pairwise(numbers)}


def course_of(places: Sequence[Place | None]) -> dict[str, str | float]:
    """The first step's place and the pace, as shares of the data. Empty unless the pace is even."""
    known = [place for place in places if place is not None]
    strides = strides_of([place.reached for place in known])
    if len(known) < len(places) or len({place.measure for place in known}) != 1:
        return {}
    if len(strides) != 1 or (stride := strides.pop()) <= 0:
        return {}
    first = known[0]
    return {
        "place": first.reached / first.whole,
        "place_per_step": stride / first.whole,
        "place_measure": first.measure,
        "place_limit": first.limit,
    }


def is_on_course(places: Sequence[Place | None], count: int, place: Place | None) -> bool:
    """Whether the step with this count is where the pace of the first steps would lead."""
    first, second = places[:2]
    if first is None or second is None or place is None or place.measure != first.measure:
        return False
    return place.reached == first.reached + (count - 1) * (second.reached - first.reached)
