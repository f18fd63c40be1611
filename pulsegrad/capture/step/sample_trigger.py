"""Notices a step that looks wrong, so that it can be sampled while the evidence is fresh."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pulsegrad.capture.moments.update import GradientNorms
from pulsegrad.capture.tensors.arrival import Arriving, is_free
from pulsegrad.capture.tensors.norms import Values


class _DeviceNorms:
    """One optimizer's norms, sent to the host in the background and judged a step or two late."""

    def __init__(self, count: int) -> None:
        self.count = count
        """How many parameters had a gradient at the latest step."""
        self._arriving: Arriving | None = None
        self._share = 1.0

    def exchange(
        self, values: Sequence[Values], share: float
    ) -> tuple[list[list[float]], float] | None:
        """Take this step's norms and batch share. Gives an earlier step's, if they have just come."""
        arrived = None
        if self._arriving and self._arriving.ready:
            arrived, self._arriving = (self._arriving.read(), self._share), None
        if not self._arriving and all(map(is_free, values)):
            self._arriving, self._share = Arriving(values), share
        return arrived


class SampleTrigger:
    """Keeps each optimizer's usual gradient norm and settings. It never waits for a device."""

    def __init__(self) -> None:
        self._usual: dict[int, tuple[float, float, float, int]] = {}
        self._on_device: dict[int, _DeviceNorms] = {}
        self._settings: dict[int, tuple[object, float]] = {}

    def odd(self, key: int, readings: Sequence[GradientNorms], share: float) -> bool:
        """Whether an optimizer's gradients have jumped or dropped, or some have come or gone.

        A batch that has only a ``share`` of the usual size is noisier, and gets that much more room.
        """
        parts = [part for reading in readings for part in reading.parts]
        on_host = [values for _, values in parts if isinstance(values, list)]
        if len(on_host) == len(parts):
            return self._judge(key, on_host, share)
        count = sum(len(ids) for ids, _ in parts)
        late = self._on_device.get(key) or self._on_device.setdefault(key, _DeviceNorms(count))
        changed, late.count = count != late.count, count
        arrived = late.exchange([values for _, values in parts], share)
        return (arrived is not None and self._judge(key, *arrived)) or changed

    def _judge(self, key: int, parts: Sequence[list[float]], share: float) -> bool:
        norm, present = 0.0, 0
        for values in parts:
            norm = math.hypot(norm, *values)
            present += len(values) - values.count(0.0)
        usual, low, high, before = self._usual.get(key) or (norm, norm, norm, present)
        if not norm < math.inf:
            return True
        # A loss near zero has gradients that swing wildly, so they must also leave their range.
        low_now, high_now = min(norm, 1.01 * low), max(norm, 0.999 * high)
        self._usual[key] = 0.9 * usual + 0.1 * norm, low_now, high_now, present
        leapt = norm * share > max(8 * usual, 1.5 * high) > 0
        return leapt or norm / share < min(usual / 30, low / 3) or present != before

    def usual_range(self, key: int) -> tuple[float, float]:
        """Norms between these two are never odd."""
        _, low, high, _ = self._usual[key]
        return low / 3, 1.5 * high

    def learn(self, key: int, norms: Sequence[float], rate: float) -> None:
        """Take in some steps' norms from within that range, and the latest learning rate."""
        usual, low, high, present = self._usual[key]
        for norm in norms:
            usual = 0.9 * usual + 0.1 * norm
            low = norm if norm < 1.01 * low else 1.01 * low
            high = norm if norm > 0.999 * high else 0.999 * high
        self._usual[key] = usual, low, high, present
        self._settings[key] = self._settings[key][0], rate

    def changed(self, key: int, modes: object, rate: object) -> bool:
        """Whether a mode has flipped, or the learning rate has leapt."""
        rate = rate if type(rate) is float else 0.0
        before = self._settings.get(key) or (modes, rate)
        self._settings[key] = modes, rate
        return modes != before[0] or rate > 8 * before[1] > 0
