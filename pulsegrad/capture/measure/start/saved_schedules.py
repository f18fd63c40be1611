"""Schedules that lay in a checkpoint beside the weights that were loaded from it."""

from __future__ import annotations

import weakref
from collections import OrderedDict, deque
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from pulsegrad._private.callers import variables_of_callers
from pulsegrad._private.schedulers import is_saved_state, settings_in
from pulsegrad._util.source import user_line
from pulsegrad.capture.moments.tap import Tap, Wires

_MOST_LOOKS = 32
"""A script that loads more often than this does so as a part of training."""
_MOST_KEPT = 4
_MOST_ENTRIES = 32
"""A larger dictionary is no checkpoint."""
_DICTS = (dict, OrderedDict)


class SavedSchedule(NamedTuple):
    """It holds nothing of the checkpoint."""

    module: weakref.ref[nn.Module]
    """The one that the weights went to."""
    steps: int
    settings: Mapping[str, Any]
    source: str
    rates: list[float]
    """The learning rates that it had reached."""


def _states_beside(weights: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Keys are often renamed on the way, so weights are known by their number."""
    for variables in variables_of_callers():
        for value in variables.values():
            if type(value) not in _DICTS or len(value) > _MOST_ENTRIES:
                continue
            entries = list(value.values())
            if any(type(entry) in _DICTS and len(entry) == len(weights) for entry in entries):
                yield from filter(is_saved_state, entries)


class SavedSchedules(Tap):
    """Looks for the checkpoint among the callers' variables, whenever weights are loaded."""

    def __init__(self, wires: Wires) -> None:
        super().__init__(wires)
        self._found: deque[SavedSchedule] = deque(maxlen=_MOST_KEPT)
        self._looks = 0
        wires.listen(nn.Module, "load_state_dict", after=self._loaded)

    def _loaded(self, args: tuple[Any, ...], kwargs: Any, result: Any, token: Any) -> None:
        self._looks += 1
        if self._looks > _MOST_LOOKS or result.missing_keys:
            return
        weights = args[1] if len(args) > 1 else kwargs["state_dict"]
        if (state := next(_states_beside(weights), None)) is not None:
            module, source = weakref.ref(args[0]), user_line() or ""
            rates = [rate for rate in state["_last_lr"] if type(rate) is float]
            self._found.append(
                SavedSchedule(module, state["last_epoch"], settings_in(state), source, rates)
            )

    def like(self, scheduler: Any, modules: Container[int]) -> SavedSchedule | None:
        """The latest with this scheduler's settings, whose weights went to one of these ids."""
        settings = settings_in(vars(scheduler))
        own = [saved for saved in list(self._found) if id(saved.module()) in modules]
        alike = [saved for saved in own if saved.settings == settings]
        if not (settings and alike):
            return None
        now = [rate for rate in scheduler.get_last_lr() if type(rate) is float]
        return None if now == alike[-1].rates else alike[-1]  # Then it goes on by other means.
