"""Brings a few numbers from a device to the training thread without leaving the device idle."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from pulsegrad._util.devices import is_device_error
from pulsegrad.capture.tensors import devices
from pulsegrad.capture.tensors.devices import kind_of

PATIENCE = 5.0
"""Seconds after which training goes on without a value, since the device may have hung."""
_OVERSLEEP, _LONGEST_SLEEP = 0.05, 0.01
"""A wait outlasts the device's work by at most this share of its length, and so many seconds."""
_PROMPT = 50e-6
"""A device that has run out of work answers within so many seconds."""
_LAZY_DEVICES = ("xla", "lazy", "meta")
"""Any copy from these runs all the work that is pending."""


def can_arrive(value: object) -> bool:
    """Whether a value is on the host already, or can be sent there in the background."""
    return not isinstance(value, Tensor) or kind_of(value.device) not in _LAZY_DEVICES


def is_free(value: object) -> bool:
    """Whether it can be sent there with no wait."""
    blocks = isinstance(value, Tensor) and kind_of(value.device) in devices.BLOCKING_COPIES
    return can_arrive(value) and not blocks


def _stream(device: torch.device) -> Any:
    if hasattr(torch, "accelerator"):
        return torch.accelerator.current_stream(device.index)
    return torch.get_device_module(device.type).current_stream(device)  # torch 2.5


class PromptReader:
    """Reads small tensors from a device that keeps up with the host, and so is idle anyway."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._was_prompt = True

    def read(self, tensor: Tensor) -> Tensor | None:
        """A copy on the host. None if the device has other work to do first, or has failed."""
        try:
            is_idle = _stream(self._device).query
            if not (self._was_prompt or is_idle()):
                return None
            copy = tensor.to("cpu", non_blocking=True)
            limit = time.perf_counter() + _PROMPT
            while not (has_come := is_idle()) and time.perf_counter() < limit:
                pass
        except RuntimeError as error:
            if not is_device_error(error):  # The loop will meet that by itself.
                raise
            return None
        self._was_prompt = has_come
        return copy if has_come else None


class Arriving:
    """Values on their way to the host.

    Waiting for them waits only for the work that was queued before them. Whatever was queued
    since, such as a backward pass, keeps the device busy meanwhile.
    """

    __slots__ = ("_events", "_numbers", "_values")
    _overdue: ClassVar[Arriving | None] = None
    """Values whose wait was given up. Until they have come, no other wait is begun."""

    def __init__(self, values: Sequence[float | list[float] | Tensor]) -> None:
        self._values = list(values)
        self._events: dict[torch.device, Any] = {}
        self._numbers: list[list[float]] | None = None
        sources = set()
        for place, value in enumerate(values):
            if isinstance(value, Tensor) and not value.is_cpu:
                in_background = kind_of(device := value.device) not in devices.BLOCKING_COPIES
                self._values[place] = value.to("cpu", non_blocking=in_background)
                if in_background:
                    sources.add(device)
        for device in sources:
            self._events[device] = _stream(device).record_event()

    @property
    def ready(self) -> bool:
        """Whether they can be read with no wait."""
        if self._numbers is not None or not self._events:
            return True
        return all(event.query() for event in self._events.values())

    def wait(self) -> bool:
        """Wait for them, within ``PATIENCE``. True if they have come.

        It keeps asking, since an event's own wait has no time limit and ignores Ctrl-C.
        """
        if self.ready:
            return True
        if Arriving._overdue is not None and not Arriving._overdue.ready:
            return False
        began, Arriving._overdue = time.monotonic(), None
        while (waited := time.monotonic() - began) < PATIENCE:
            time.sleep(min(waited * _OVERSLEEP, _LONGEST_SLEEP))
            if self.ready:
                return True
        Arriving._overdue = self
        return False

    def read(self) -> list[list[float]]:
        """Each value as a flat list. It waits for as long as that takes."""
        if self._numbers is None:
            for event in self._events.values():
                if not event.query():
                    event.synchronize()
            self._numbers = [_listed(value) for value in self._values]
        return self._numbers


def _listed(value: float | list[float] | Tensor) -> list[float]:
    if isinstance(value, Tensor):
        numbers = value.tolist()
        return numbers if isinstance(numbers, list) else [numbers]
    return value if isinstance(value, list) else [value]
