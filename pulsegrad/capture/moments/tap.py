"""How a measurement hears of calls that are no moment of a step, such as ``load_state_dict``."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from pulsegrad.capture.moments.loss_graph import LossGraph

AnyTap = TypeVar("AnyTap", bound="Tap")
Listener = TypeVar("Listener")
Before = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Takes a call's arguments, ``self`` first for a method, and its keyword arguments."""
After = Callable[[tuple[Any, ...], dict[str, Any], Any, Any], None]
"""Takes the same, then the call's result, then what ``Before`` returned."""
Function = Callable[..., Any]
Quicker = Callable[[Function, Function], Function]
"""Takes the original function and the one that tells the listeners. Returns what replaces both."""


class Wires(Protocol):
    """What a tap listens with."""

    is_on: bool
    """False once the session has ended, or the tap has failed."""

    def listen(
        self,
        owner: Any,
        name: str,
        before: Before | None = None,
        after: After | None = None,
        quicker: Quicker | None = None,
    ) -> None:
        """Hear of each call of a class's or a module's function, until the session ends.

        The listeners run on the caller's thread. They are left out while that thread is paused or
        is being traced by torch.compile. If one raises, its tap is switched off with a note.
        A function that is called in every step may have a ``quicker`` way for its usual calls.
        """

    def give_up(self, error: Exception) -> None:
        """Switch the tap off with a note, after an error on such a way."""

    def tap(self, cls: type[AnyTap]) -> AnyTap:
        """Another tap that some measurement names. Do not ask for it in ``__init__``."""

    def expect_changes(self) -> None:
        """Something unusual has happened, so the step under way must not take the fast path."""


class Tap:
    """Listens to the whole process from ``init()`` on, when no model is known yet.

    It keeps what it hears, weakly and within a bound, for the measurements that name it in their
    ``taps``. There is one instance, whatever the number of runs.
    """

    def __init__(self, wires: Wires) -> None:
        self.wires = wires

    def before_backward(self, loss: LossGraph) -> object | None:
        """Look at any loss, even the first step's. The answer goes in ``BackwardPass.notes``.

        It is not called on the fast path.
        """
        return None


class Listeners(Generic[Listener]):
    """The measurements that a tap tells at once of what it hears. They are held weakly."""

    def __init__(self) -> None:
        self._known: list[tuple[weakref.ref[Listener], int]] = []

    def add(self, listener: Listener) -> None:
        """Call this on its training thread."""
        alive = [known for known in self._known if known[0]()]
        self._known = [*alive, (weakref.ref(listener), threading.get_ident())]

    def remove(self, listener: Listener) -> None:
        """It is told no more."""
        self._known = [known for known in self._known if known[0]() is not listener]

    def of_this_thread(self) -> list[Listener]:
        """On another thread, training may go on meanwhile."""
        own = (reference() for reference, thread in self._known if thread == threading.get_ident())
        return [listener for listener in own if listener is not None]
