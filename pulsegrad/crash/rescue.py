"""Holds a dying process for a few seconds, so that its trace can be saved.

A Python handler never runs on a native abort. So libc's ``sleep`` is the handler: it is given the
signal's number, and parks the dying thread for that many seconds without the GIL.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from pulsegrad.crash.stacks import DEFERRED, Stacks, sidecar
from pulsegrad.store import evidence
from pulsegrad.swap import swap

DEADLINE = 13.0
_PARKED = (signal.SIGABRT, signal.SIGSEGV)


class Rescue:
    """Only with ``profile``."""

    def __init__(
        self, folder: Path, undo: ExitStack, stacks: Stacks, snapshot: Callable[[], None]
    ) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._libc = ctypes.CDLL(None)
        self._saved = {number: ctypes.create_string_buffer(256) for number in _PARKED}
        files = [folder / name for name in (evidence.STACKS, evidence.SIGTERM, DEFERRED)]
        self._sidecar = sidecar("deadline", self._pid, DEADLINE, *files, stdin=subprocess.DEVNULL)
        abort = os.abort

        def abort_after_saving() -> NoReturn:
            try:
                if self._pid == os.getpid():  # It would hold the GIL, and no rescue could run.
                    snapshot()
                    self._restore()
            finally:
                abort()

        swap(undo, os, "abort", abort_after_saving)
        undo.callback(self._close)
        self._stacks: Stacks | None = stacks
        # Under faulthandler, which hands a signal on after writing the stacks.
        faulthandler.disable()
        for number, saved in self._saved.items():
            self._libc.sigaction(int(number), None, saved)
            # A fault comes again when the handler returns, and must then be fatal. A second
            # thread's abort must be parked like the first.
            install = self._libc.sysv_signal if number is signal.SIGSEGV else self._libc.signal
            install(int(number), self._libc.sleep)
        stacks.enable()

    def _restore(self, stacks_too: bool = True) -> None:
        if stacks := self._stacks:
            self._stacks = None
            faulthandler.disable()
            for number, saved in self._saved.items():
                self._libc.sigaction(int(number), saved, None)
            if stacks_too:
                stacks.enable()

    def fatal_signal(self) -> signal.Signals | None:
        """The signal that a thread is parked in, if any."""
        if not (self._folder / evidence.STACKS).stat().st_size:
            return None
        first_line = evidence.read_text(self._folder / evidence.STACKS).partition("\n")[0]
        return (
            signal.SIGSEGV
            if "Segmentation" in first_line
            else signal.SIGABRT
            if "Aborted" in first_line
            else None
        )

    def let_go(self, number: signal.Signals) -> None:
        """Have the process die as it would have, earlier handlers included."""
        if number is signal.SIGTERM and self._stacks:
            self._stacks.release_sigterm()
        else:
            self._restore(stacks_too=False)
        os.kill(self._pid, number)

    def _close(self) -> None:
        self._restore()
        if self._pid == os.getpid():
            self._sidecar.kill()
        self._sidecar.wait()
