"""The order in which a sampled step's modules ran."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter

import torch

from pulsegrad._private import pytorch
from pulsegrad.capture.attribution.model_index import ModelIndex


class Timeline:
    """Which module was running when each autograd node was made."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, str]] = []
        self._ends: list[int] = []
        self._layers: list[tuple[int, str]] = []

    def add(self, start: int, end: int, name: str, has_parameters: bool) -> None:
        """A call has ended. It made the nodes numbered from ``start`` up to ``end``."""
        self._spans.append((start, end, name))
        self._ends.append(end)
        if has_parameters:
            self._layers.append((end, name))

    def inside(self, number: int) -> str | None:
        """The innermost module around a node; None for one that was made outside the model."""
        for place in range(bisect_right(self._ends, number), len(self._spans)):
            if self._spans[place][0] <= number:
                return self._spans[place][2]
        return None

    def ended_at(self, number: int) -> list[tuple[str, bool]]:
        """The modules that ended just before a node, innermost first, and whether each made no node."""
        return [(name, start == end) for start, end, name in self._spans if end == number]

    def layer_before(self, number: int) -> str | None:
        """The module with parameters that finished last before a node."""
        place = bisect_right(self._layers, number, key=lambda layer: layer[0])
        return self._layers[place - 1][1] if place else None

    def order(self) -> dict[str, int]:
        """Modules by the end of their last call."""
        return {name: place for place, (_, _, name) in enumerate(self._spans)}


class ForwardTrace:
    """Follows the forward hooks, and tells training calls from evaluation and recomputation."""

    def __init__(self, index: ModelIndex, hooked: bool = True, complete: bool = True) -> None:
        self.index = index
        self.hooked = hooked
        """False for a compiled model, whose timeline says nothing of the loss's graph."""
        self.complete = complete
        """False if it sees only some of the modules."""
        self.timeline = Timeline()
        self.calls: Counter[str] = Counter()
        """How many training calls each module has had in this step."""
        self._stack: list[tuple[int, bool]] = []

    def enter(self) -> None:
        """A module of the model is about to run."""
        if not pytorch.is_inside_backward():
            # Within a training pass, a part may run without autograd: reentrant checkpoints do.
            training = torch.is_grad_enabled() or bool(self._stack and self._stack[-1][1])
            self._stack.append((pytorch.sequence_number(), training))

    def leave(self, name: str) -> bool:
        """It has run. True if that was part of a training pass, and not a repeat of one."""
        if pytorch.is_inside_backward():
            if self.calls[name]:
                return False
            start, training = None, torch.is_grad_enabled()
        else:
            start, training = self._stack.pop() if self._stack else (None, False)
        if not training:
            return False
        self.calls[name] += 1
        if start is not None:
            has_parameters = self.index.info.by_name[name].parameters > 0
            self.timeline.add(start, pytorch.sequence_number(), name, has_parameters)
        return True
