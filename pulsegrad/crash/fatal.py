"""Stacks on a fatal signal, and for a profile, holding the dying process for a few seconds.

A Python handler never runs on a native abort. So libc's ``sleep`` is the handler: it is given the
signal's number, and parks the dying thread for that many seconds without the GIL.

Reading a running thread's frames from a signal handler can fault, which would lose the trace. So a
thread that is to be parked writes its own stack alone, and the others are written under the GIL. If
that is not to be had, no frame moves, and the sidecar asks for them with a spare signal.
"""

from __future__ import annotations

import ctypes
import faulthandler
import signal
import sys
from contextlib import ExitStack, suppress
from faulthandler import disable, enable, is_enabled
from pathlib import Path
from typing import Any

from pulsegrad._private.python import faulthandler_files
from pulsegrad.crash.handlers import Handlers
from pulsegrad.crash.outlet import Outlet
from pulsegrad.store import evidence
from pulsegrad.swap import swap

_WORDS = {
    "SIGABRT": b"Aborted",
    "SIGSEGV": b"Segmentation",
    "SIGBUS": b"Bus error",
    "SIGFPE": b"Floating",
    "SIGILL": b"Illegal",
}
_PARKED = {word: signal.Signals[name] for name, word in _WORDS.items() if hasattr(signal, name)}


def _spare_signal() -> int:
    """A real-time signal that Python knows no handler of; 0 if there is none."""
    numbers = range(signal.SIGRTMAX - 3, signal.SIGRTMIN, -1)
    return next((number for number in numbers if signal.getsignal(number) is signal.SIG_DFL), 0)


class Fatal(Handlers):
    """To the user's code, faulthandler seems to be as they left it."""

    def __init__(self, folder: Path, undo: ExitStack, parks: bool) -> None:
        self._path, self._parks = folder / evidence.STACKS, parks
        self._theirs = self._their_file()
        self._outlet: Outlet | None = None
        self._saved: dict[int, Any] = {}
        self._spare = 0
        super().__init__(tuple(_PARKED.values()), undo)
        swap(undo, faulthandler, "enable", self._enable)
        swap(undo, faulthandler, "disable", self._disable)
        swap(undo, faulthandler, "is_enabled", self._is_enabled)

    @staticmethod
    def _their_file() -> Any:
        return (faulthandler_files() or [2])[-1] if is_enabled() else None

    def _enable(self, file: Any = None, *args: Any, **kwargs: Any) -> None:
        file = sys.stderr if file is None else file
        with self._aside():
            enable(file, *args, **kwargs)
            self._theirs = file

    def _disable(self) -> bool:
        with self._aside():
            self._theirs = None
            return bool(disable())  # type: ignore[func-returns-value]

    def _is_enabled(self) -> bool:
        return is_enabled() if self._closed else self._theirs is not None

    def _arm(self) -> None:
        self._spare = _spare_signal() if self._parks else 0
        try:
            self._outlet = Outlet(self._path, self._theirs, self._parks, self._spare)
        except ValueError:  # They have closed their file.
            self._outlet = Outlet(self._path, None, self._parks, self._spare)
        disable()
        if self._spare:
            faulthandler.register(self._spare, self._outlet.descriptor)
        if self._parks:  # Under faulthandler, which hands a signal on after writing the stacks.
            libc = ctypes.CDLL(None)
            for number in map(int, _PARKED.values()):
                self._saved[number] = ctypes.create_string_buffer(256)
                libc.sigaction(number, None, self._saved[number])
                # A fault comes again when the handler returns, and must then be fatal. A second
                # thread's abort must be parked like the first.
                (libc.signal if number == signal.SIGABRT else libc.sysv_signal)(number, libc.sleep)
        enable(self._outlet.descriptor, all_threads=not self._spare)

    def _disarm(self) -> None:
        disable()
        while self._saved:
            ctypes.CDLL(None).sigaction(*self._saved.popitem(), None)
        if self._theirs is not None:
            with suppress(OSError, ValueError):
                enable(self._theirs)
        outlet, self._outlet = self._outlet, None
        if outlet:
            outlet.close()
        if self._spare:
            faulthandler.unregister(self._spare)

    def parked(self) -> signal.Signals | None:
        """The signal that a thread has just been parked in, if any. It completes the stacks."""
        outlet = self._outlet
        text = outlet.news() if self._parks and outlet else b""
        if outlet and outlet.broken and outlet is self._outlet:
            self.stop_parking()
        number = next((number for word, number in _PARKED.items() if word in text), None)
        if number and outlet and outlet is self._outlet and self._spare:
            faulthandler.dump_traceback(outlet.descriptor)
        return number

    def stop_parking(self) -> None:
        """From now on a fatal signal only leaves stacks."""
        with self._aside():
            self._parks = False

    def let_go(self) -> None:
        """Leave the signal to earlier handlers. The stacks have been written already."""
        self._theirs = None
        self.close()
