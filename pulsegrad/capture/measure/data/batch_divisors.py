"""Finds hidden features that are divided by a statistic of their whole batch, in a loss's graph."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from pulsegrad.capture.measure.data.operations import (
    LAYERS,
    RESHAPES,
    WEIGHTS,
    Op,
    past,
    walk,
)

_STATISTICS = {
    "mean": "mean",
    "sum": "sum",
    "std": "standard deviation",
    "var": "variance",
    "norm": "norm",
    "linalgvectornorm": "norm",
    "max": "maximum",
    "amax": "maximum",
}
_CENTRED = ("std", "var")
_INVERSES = {"rsqrt", "reciprocal"}
_RESCALINGS = RESHAPES | _INVERSES | {"expand", "expandas", "sqrt", "pow", "abs"}
_RESCALINGS |= {"add", "sub", "mul", "div", "clamp", "clampmin"}
_MOST_RESCALINGS = 8
_NEARBY = 6


class Divisor(NamedTuple):
    """A statistic that all rows share."""

    name: str
    """In words."""
    op: Op
    is_scalar: bool
    """If not, there is one for each feature."""


def _has_trained_weight(op: Op) -> bool:
    """Whether it is a layer, and not a product of features such as a loss may hold."""
    if op.name not in LAYERS:
        return False
    others = [past(other, RESHAPES) for other in op.trained_inputs if other is not op.first]
    return bool(others) and all(other is not None and other.name in WEIGHTS for other in others)


def hidden_features(roots: list[Op]) -> list[Op]:
    """The operations whose results go on to a trained layer as its data, and not as its weights."""
    last = [
        op for op in walk(roots, lambda op: not _has_trained_weight(op)) if _has_trained_weight(op)
    ]
    found, seen = list(last), set(map(id, last))
    for op in found:
        for earlier in [op.first] if op.name in LAYERS else op.inputs:
            if earlier is not None and earlier.needs_grad and id(earlier) not in seen:
                seen.add(id(earlier))
                found.append(earlier)
    return found


def _statistic_in(factor: Op) -> tuple[Op, bool] | None:
    """The reduction of which this factor is a plain function, and whether it is its inverse."""
    op, is_inverse = factor, False
    for _ in range(_MOST_RESCALINGS):
        if op.name in _STATISTICS:
            return op, is_inverse
        if op.name not in _RESCALINGS or not op.trained_inputs:
            return None
        exponent = op.setting("exponent") if op.name == "pow" else None
        is_negative = isinstance(exponent, int | float) and exponent < 0
        is_under = op.name == "div" and op.trained_inputs[0] is not op.first
        is_inverse ^= op.name in _INVERSES or is_negative or is_under
        op = op.trained_inputs[0]
    return None


class _Scaling(NamedTuple):
    """Rows that are multiplied or divided by a statistic."""

    scaled: Op
    statistic: Op
    divides: bool
    result: Op


def _scalings(features: list[Op], rows: int) -> Iterator[_Scaling]:
    for op in features:
        if op.name not in ("mul", "div") or len(op.inputs) != 2:
            continue
        for place, factor in enumerate(op.inputs):
            found = _statistic_in(factor) if factor is not None and factor.needs_grad else None
            scaled = op.inputs[1 - place]
            if found and scaled is not None and len(op.shape) > 1 and op.shape[0] == rows:
                statistic, is_inverse = found
                divides = is_inverse != (op.name == "div" and place == 1)
                yield _Scaling(scaled, statistic, divides, op)


def _is_rows_first(shape: tuple[int, ...], rows: int) -> bool:
    """If the second axis is as long as the first, either may be the batch's."""
    return shape[:1] == (rows,) and shape[1:2] != (rows,)


def _spans_the_rows(statistic: Op, rows: int) -> bool:
    source = statistic.first
    if source is None or source.shape[:1] != (rows,):
        return False
    if statistic.size == 1:
        return True
    has_own_shape = statistic.shape in (source.shape[1:], (1, *source.shape[1:]))
    return has_own_shape and _is_rows_first(source.shape, rows)


def _is_of_the_same_features(scaling: _Scaling) -> bool:
    """Whether the statistic is taken of what it scales, and that is a layer's output."""
    behind = list(walk([scaling.statistic]))
    has_layer = any(op.name in LAYERS or op.name == "embedding" for op in behind)
    near_scaled = set(islice(walk([scaling.scaled]), _NEARBY))
    return has_layer and not near_scaled.isdisjoint(behind[:_NEARBY])


def _is_centred(scaled: Op) -> bool:
    """A hand-written batch norm may apply its gain before it divides."""
    parts = scaled.trained_inputs if scaled.name == "mul" else [scaled]
    return any(part.name == "sub" for part in parts)


def _is_noise(op: Op, result: Op) -> bool:
    """Whether it is untrained values times one number, such as the signal's power."""
    scales = op.trained_inputs if op.name == "mul" and op is not result else []
    return len(scales) == 1 and scales[0].size == 1


def _in_words(statistic: Op) -> str:
    is_of_squares = statistic.first is not None and statistic.first.name == "pow"
    name = _STATISTICS[statistic.name]
    return f"{name} of squares" if is_of_squares and name in ("mean", "sum") else name


def _gets_noise(result: Op, features: list[Op]) -> bool:
    """A transmitter's power is limited over the batch, and then the channel adds its noise."""
    for op in features:
        signals = [part for part in op.trained_inputs if not _is_noise(part, result)]
        if op.name == "add" and len(signals) == 1 and result in islice(walk(signals), 2):
            return True
    return False


def batch_divisor(features: list[Op], rows: int) -> Divisor | None:
    """The last one. A batch norm that is written by hand is none, nor a scale that is undone."""
    for op in features:  # Compiled code keeps F.normalize whole.
        if op.name == "normalize" and op.setting("dim") == 0 and _is_rows_first(op.shape, rows):
            return Divisor("norm", op, False)
    scalings = list(_scalings(features, rows))
    undone = {scaling.statistic for scaling in scalings if not scaling.divides}
    for scaling in scalings:
        scaled, statistic, _, result = scaling
        if statistic in undone or not _spans_the_rows(statistic, rows):
            continue
        is_scalar = statistic.size == 1
        if not is_scalar and (statistic.name in _CENTRED or _is_centred(scaled)):
            continue
        if _is_of_the_same_features(scaling) and not _gets_noise(result, features):
            return Divisor(_in_words(statistic), statistic, is_scalar)
    return None
