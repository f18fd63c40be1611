"""Finds the two terms of a variational autoencoder's loss in its graph."""

from __future__ import annotations

from typing import NamedTuple

from pulsegrad.capture.measure.data.operations import (
    LAYERS,
    RESHAPES,
    Op,
    past,
    walk,
)

_ERRORS = ("mseloss", "binarycrossentropy", "binarycrossentropywithlogits")
_STANDARDISING = RESHAPES | {"sub", "div", "expand"}
_SUMS = RESHAPES | {"add", "sub", "rsub", "neg", "sum", "mean", "expand"}


class Terms(NamedTuple):
    """A loss of just a reconstruction's error and a KL term."""

    error: Op
    """One of torch's losses, or the square of a difference."""
    squares: Op
    """The squares of the code's means, which the KL term counts at a half each."""


def _only_weighs(op: Op) -> bool:
    """Free bits, a target capacity and a learned weight all do more than this."""
    return op.name in _SUMS or (op.name in ("mul", "div") and len(op.trained_inputs) == 1)


def _is_square(op: Op) -> bool:
    return op.name == "pow" and op.setting("exponent") == 2 and len(op.shape) > 1


def _is_error(op: Op) -> bool:
    if op.name in _ERRORS:
        return len(op.trained_inputs) == 1
    difference = past(op.first, RESHAPES) if _is_square(op) else None
    return difference is not None and difference.name == "sub"


def _drawn_around(mean: Op, decoded: list[Op]) -> Op | None:
    """The code: the mean, plus noise times a learned spread."""
    for op in decoded:
        parts = [past(part, _STANDARDISING) for part in op.trained_inputs if op.name == "add"]
        if mean in parts and any(part is not None and part.name == "mul" for part in parts):
            return op
    return None


def _reads_more_than_the_code(error: Op, code: Op, encoder: set[Op]) -> bool:
    """A decoder that is given a condition, or a skip connection, may do well without its code."""
    for op in walk([error], lambda op: op is not code):
        if op is code:
            continue
        starts_anew = op.name == "embedding" or (op.name in LAYERS and op.first is None)
        takes_data = op.name in ("cat", "stack", "add") and None in op.inputs
        if starts_anew or takes_data or (op.name in LAYERS and op in encoder):
            return True
    return False


def terms_of(roots: list[Op]) -> Terms | None:
    """None unless the decoder reads the code alone, and no third term rewards either of them."""
    terms = list(walk(roots, _only_weighs))
    squares = [op for op in terms if _is_square(op)]
    for error in filter(_is_error, terms if squares else ()):
        decoded = list(walk([error]))
        for square in squares:
            mean = past(square.first, _STANDARDISING)
            code = _drawn_around(mean, decoded) if mean and square is not error else None
            if code is None:
                continue
            encoder = set(walk([code]))
            others = walk(roots, lambda op: op is not error and op not in encoder)  # noqa: B023
            has_third_term = any(op.name in LAYERS and op not in encoder for op in others)
            if not has_third_term and not _reads_more_than_the_code(error, code, encoder):
                return Terms(error, square)
    return None
