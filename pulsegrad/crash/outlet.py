"""Where faulthandler writes. It has room for one file, and the user may want that too."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

_SIDECAR = Path(__file__).with_name("sidecar.py")
DEADLINE = 13.0
"""Seconds for which a death may be held back."""


class Outlet:
    """A descriptor that leads to our file, and to the user's if they have one.

    With ``held``, output means that a death is being held back. It is then heard of even if the
    disk is full or the store is gone, and the process is killed at the deadline. It is sent the
    ``spare`` signal if the other threads' stacks do not follow.
    """

    def __init__(self, path: Path, theirs: Any = None, held: bool = False, spare: int = 0) -> None:
        self.broken = False
        """Whether the sidecar has gone, so that nothing more is heard."""
        self._file = self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._size, self._pid = os.fstat(self._file).st_size, os.getpid()
        self._sidecar: subprocess.Popen[bytes] | None = None
        self._bell: int | None = None
        if (theirs is None and not held) or os.name != "posix":
            return
        with ExitStack() as lent:
            targets = [self._file]
            if theirs is not None:
                targets.append(os.dup(theirs if isinstance(theirs, int) else theirs.fileno()))
                lent.callback(os.close, targets[-1])
            if held:
                self._bell, rope = os.pipe()
                os.set_blocking(self._bell, False)
                targets.append(rope)
                lent.callback(os.close, rope)
            words = (_SIDECAR, self._pid, DEADLINE * held, spare, *targets)
            self._sidecar = subprocess.Popen(
                [sys.executable, "-I", "-S", *map(str, words)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=targets,
                start_new_session=True,
            )
        assert self._sidecar.stdin is not None
        self.descriptor = self._sidecar.stdin.fileno()

    def news(self) -> bytes:
        """The start of what has been written since the last call."""
        try:
            if self._bell is not None:
                self.broken = not (text := os.read(self._bell, 4096))
                return text
            start, self._size = self._size, os.fstat(self._file).st_size
            return os.pread(self._file, 100, start) if self._size > start else b""
        except OSError:
            return b""

    def close(self) -> bytes:
        """Returns the last news."""
        if self._sidecar and self._sidecar.stdin:
            self._sidecar.stdin.close()
            try:
                self._sidecar.wait(1)  # In a forked child, this returns at once.
            except subprocess.TimeoutExpired:
                self._sidecar.kill()
                self._sidecar.wait()
        last = self.news() if self._pid == os.getpid() and self._bell is not None else b""
        for descriptor in (self._file, self._bell):
            if descriptor is not None:
                os.close(descriptor)
        self._file, self._bell = -1, None
        return last
