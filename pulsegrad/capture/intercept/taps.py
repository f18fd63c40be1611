"""Makes the measurements' taps, and keeps each from harming training."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from torch.compiler import is_dynamo_compiling

from pulsegrad._private import pytorch
from pulsegrad._util.patching import swap
from pulsegrad.capture.measure import MEASUREMENTS
from pulsegrad.capture.moments.loss_graph import LossGraph
from pulsegrad.capture.moments.tap import After, AnyTap, Before, Quicker, Tap
from pulsegrad.capture.pause import pause

Fail = Callable[[str, BaseException], None]


class _Wires:
    """One tap's wrappers. See ``Wires``."""

    def __init__(
        self,
        name: str,
        undo: ExitStack,
        fail: Fail,
        changes: Callable[[], None],
        taps: Mapping[type[Tap], Tap],
    ) -> None:
        self._taps = taps
        self._name, self._undo, self._fail, self._changes = name, undo, fail, changes
        self.is_on = True
        undo.callback(self._switch_off)

    def _switch_off(self) -> None:
        self.is_on = False

    def give_up(self, error: Exception) -> None:
        self._switch_off()
        self._fail(self._name, error)

    def tap(self, cls: type[AnyTap]) -> AnyTap:
        return cast(AnyTap, self._taps[cls])

    def expect_changes(self) -> None:
        self._changes()

    def guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run some of the tap's code. What that calls is not heard of in turn."""
        if not self.is_on or pause.depth:
            return None
        pause.depth = 1
        try:
            return work(*arguments)
        except Exception as error:
            self.give_up(error)
            return None
        finally:
            pause.depth = 0  # Not a call, in which Ctrl-C could strike.

    def listen(
        self,
        owner: Any,
        name: str,
        before: Before | None = None,
        after: After | None = None,
        quicker: Quicker | None = None,
    ) -> None:
        original, guarded = getattr(owner, name), self.guarded
        uncompiled = partial(pytorch.outside_compiler, guarded)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            call = uncompiled if pytorch.frame_compiler() else guarded
            token = call(before, args, kwargs) if before else None
            result = original(*args, **kwargs)
            if after:
                call(after, args, kwargs, result, token)
            return result

        outer = pytorch.not_compiled(original, wrapper)
        if quicker:
            outer = pytorch.not_compiled(original, quicker(original, outer))
        swap(self._undo, owner, name, outer)


class Taps:
    """One instance of each tap that a measurement names."""

    def __init__(self, undo: ExitStack, fail: Fail, expect_changes: Callable[[], None]) -> None:
        self.by_class: dict[type[Tap], Tap] = {}
        self._on_backward: list[tuple[_Wires, Tap]] = []
        for cls in dict.fromkeys(tap for measurement in MEASUREMENTS for tap in measurement.taps):
            wires = _Wires(f"the tap {cls.__name__}", undo, fail, expect_changes, self.by_class)
            tap = self.by_class[cls] = cls(wires)
            if cls.before_backward is not Tap.before_backward:
                self._on_backward.append((wires, tap))

    def notes_on(self, loss: LossGraph) -> dict[type, Any]:
        """What they see in a loss."""
        return {
            type(tap): note
            for wires, tap in self._on_backward
            if (note := wires.guarded(tap.before_backward, loss)) is not None
        }
