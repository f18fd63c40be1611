"""Notices a step that looks wrong, so that it can be sampled while the evidence is fresh."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pulsegrad.capture.moments.update import NormReading


def _summed(parts: Sequence[list[float]]) -> tuple[float, int]:
    """The norm of all gradients, and how many of them are not zero."""
    norm, present = 0.0, 0
    for values in parts:
        norm = math.hypot(norm, *values)
        present += len(values) - values.count(0.0)
    return norm, present


class SampleTrigger:
    """Keeps each optimizer's usual gradient norm and settings. It never waits for a device."""

    def __init__(self) -> None:
        self._usual: dict[int, tuple[float, float, float, int]] = {}
        self._counts: dict[int, int] = {}
        """On a device, how many parameters had a gradient at the latest step."""
        self._awaited: dict[int, tuple[NormReading, float]] = {}
        """Norms on their way from there, with their batch's share. They are judged when they come."""
        self._settings: dict[int, tuple[object, float]] = {}

    def odd(self, key: int, norms: NormReading, share: float) -> bool:
        """Whether an optimizer's gradients have jumped or dropped, or some have come or gone.

        A batch that has only a ``share`` of the usual size is noisier, and gets that much more room.
        """
        if norms.on_host:
            return self._judge(key, norms.parts(), share)
        is_odd = norms.count != self._counts.get(key, norms.count)
        self._counts[key] = norms.count
        if key in self._awaited and self._awaited[key][0].ready:
            earlier, earlier_share = self._awaited.pop(key)
            is_odd |= self._judge(key, earlier.parts(), earlier_share)
        self._awaited.setdefault(key, (norms, share))
        return is_odd

    def put_off(self, key: int, norms: NormReading) -> None:
        """Judge these norms of the fast path when they have come."""
        self._awaited[key] = norms, 1.0

    def catch_up(self, key: int) -> bool:
        """Judge the awaited norms, if any. False if they may be odd, and are left for ``odd``."""
        if key not in self._awaited:
            return True
        norms, share = self._awaited[key]
        if not norms.ready:
            return False
        norm, present = _summed(norms.parts())
        if self._is_odd(key, norm, present, share):
            return False
        del self._awaited[key]
        self._take_in(key, norm, present)
        return True

    def _judge(self, key: int, parts: Sequence[list[float]], share: float) -> bool:
        norm, present = _summed(parts)
        is_odd = self._is_odd(key, norm, present, share)
        if norm < math.inf:
            self._take_in(key, norm, present)
        return is_odd

    def _is_odd(self, key: int, norm: float, present: int, share: float) -> bool:
        if not norm < math.inf:
            return True
        usual, low, high, before = self._usual.get(key) or (norm, norm, norm, present)
        # A loss near zero has gradients that swing wildly, so they must also leave their range.
        leapt = norm * share > max(8 * usual, 1.5 * high) > 0
        return leapt or norm / share < min(usual / 30, low / 3) or present != before

    def _take_in(self, key: int, norm: float, present: int) -> None:
        usual, low, high, _ = self._usual.get(key) or (norm, norm, norm, present)
        self._usual[key] = usual, low, high, present
        self.learn(key, (norm,))

    def routine_norms(self, key: int) -> tuple[float, float, int]:
        """A norm between the first two is never odd, if so many gradients are not zero.

        The range is empty until some norms have been judged.
        """
        _, low, high, present = self._usual.get(key) or (0.0, math.inf, 0.0, 0)
        return low / 3, 1.5 * high, present

    def learn(self, key: int, norms: Sequence[float]) -> None:
        """Take in some steps' finite norms."""
        usual, low, high, present = self._usual[key]
        for norm in norms:
            usual = 0.9 * usual + 0.1 * norm
            low = norm if norm < 1.01 * low else 1.01 * low
            high = norm if norm > 0.999 * high else 0.999 * high
        self._usual[key] = usual, low, high, present

    def learn_rate(self, key: int, rate: float) -> None:
        """The learning rate has come to this value without a leap."""
        self._settings[key] = self._settings[key][0], rate

    def changed(self, key: int, modes: object, rate: object) -> bool:
        """Whether a mode has flipped, or the learning rate has leapt."""
        rate = rate if type(rate) is float else 0.0
        before = self._settings.get(key) or (modes, rate)
        self._settings[key] = modes, rate
        return modes != before[0] or rate > 8 * before[1] > 0
