"""Backward passes of the fast path that need not be kept, since their loss's code is known."""

from __future__ import annotations

from torch import Tensor

from pulsegrad.capture.incidents.history import LossHistory
from pulsegrad.capture.incidents.kept_passes import KeptPasses


class SparedPasses:
    """Asks ``KeptPasses`` once for many passes, and tells it of them in ``settle``."""

    def __init__(self, kept: KeptPasses, losses: LossHistory) -> None:
        self._kept, self._losses = kept, losses
        self._allowed = self._untold = 0
        self._operations: int | None = None
        """How many nodes the losses that are allowed have, after the model's last call."""
        self._first_node = self._next_node = 0
        """Of the latest pass, and of the one after it."""

    def spare(self, value: float | Tensor, operations: int | None, next_node: int) -> bool:
        """False if this pass must be kept."""
        if (
            type(value) is not float
            or self._untold == self._allowed
            or operations != self._operations
        ):
            self.settle()
            self._allowed, self._next_node = self._kept.may_spare(operations)
            self._operations = operations
            if type(value) is not float or not self._allowed:
                self._allowed = 0
                return False
        self._untold += 1
        self._first_node, self._next_node = self._next_node, next_node
        return True

    def settle(self) -> None:
        """Call it before ``KeptPasses`` hears of anything else. The next pass asks anew."""
        untold, self._untold, self._allowed = self._untold, 0, 0
        if untold:
            self._kept.count_spared(untold, self._next_node, self._losses.mean)

    def keep_latest(self, value: float) -> None:
        """That pass is wanted after all."""
        self.settle()
        self._kept.keep_spared(range(self._first_node, self._next_node), value)
