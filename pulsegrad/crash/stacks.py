"""faulthandler, set up so that the user's own handlers and output go on working."""

from __future__ import annotations

import faulthandler
import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pulsegrad.store import evidence
from pulsegrad.swap import swap

DEFERRED = "sigterm-deferred"
_enable = faulthandler.enable


def sidecar(*arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Start sidecar.py where no signal for the job reaches it."""
    script = Path(__file__).with_name("sidecar.py")
    command = [sys.executable, "-I", "-S", str(script), *map(str, arguments)]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdout=quiet, stderr=quiet, start_new_session=True, **options)


def _users_file() -> Any:
    """The file that faulthandler holds. It has no getter, and forgets a bare descriptor."""
    files = [item for item in gc.get_referents(faulthandler) if hasattr(item, "fileno")]
    return files[-1] if files else 2


class _Outlet:
    """A descriptor that leads to our file, and to the user's if they have one."""

    def __init__(self, path: Path, theirs: Any = None) -> None:
        self._file = self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._copier: subprocess.Popen[bytes] | None = None
        if theirs is not None and os.name == "posix":
            other = os.dup(theirs if isinstance(theirs, int) else theirs.fileno())
            try:
                both = (self._file, other)
                self._copier = sidecar("copy", *both, stdin=subprocess.PIPE, pass_fds=both)
            finally:
                os.close(other)
            assert self._copier.stdin is not None
            self.descriptor = self._copier.stdin.fileno()

    def close(self, forked: bool = False) -> None:
        os.close(self._file)
        if self._copier and self._copier.stdin:
            self._copier.stdin.close()
            if not forked:
                self._copier.kill()
            self._copier.wait()


class Stacks:
    """Writes all threads' stacks on a fatal signal and on SIGTERM."""

    def __init__(self, folder: Path, undo: ExitStack, defer_sigterm: bool) -> None:
        self.deferring = False
        """Whether SIGTERM is being held back for the rescue."""
        self._folder, self._may_defer, self._pid = folder, defer_sigterm, os.getpid()
        self._theirs = _users_file() if faulthandler.is_enabled() else None
        self._fatal = _Outlet(folder / evidence.STACKS, self._theirs)
        self._sigterm: _Outlet | None = None
        self._handler = signal.getsignal(signal.SIGTERM)
        self.enable()
        if hasattr(faulthandler, "register"):
            theirs = _users_file()
            registered = faulthandler.unregister(signal.SIGTERM)  # type: ignore[func-returns-value]
            self._sigterm = _Outlet(folder / evidence.SIGTERM, theirs if registered else None)
            self._register()
        swap(undo, faulthandler, "enable", self._enabled_by_user)
        undo.callback(self._close)

    def enable(self) -> None:
        """Install the handlers of fatal signals, over whatever is there."""
        _enable(self._fatal.descriptor, all_threads=True)

    def _enabled_by_user(self, file: Any = None, *args: Any, **kwargs: Any) -> None:
        _enable(sys.stderr if file is None else file, *args, **kwargs)  # It checks the arguments.
        if self._pid == os.getpid():
            self._theirs, old = sys.stderr if file is None else file, self._fatal
            with suppress(OSError):
                self._fatal = _Outlet(self._folder / evidence.STACKS, self._theirs)
                self.enable()
                old.close()

    def _register(self) -> None:
        assert self._sigterm is not None
        self._handler = signal.getsignal(signal.SIGTERM)
        self.deferring = self._may_defer and self._handler is signal.SIG_DFL
        marker = self._folder / DEFERRED
        if self.deferring:
            marker.write_bytes((self._folder / evidence.SIGTERM).read_bytes())
        else:
            marker.unlink(missing_ok=True)
        faulthandler.register(signal.SIGTERM, self._sigterm.descriptor, chain=not self.deferring)
        # Otherwise a blocked system call would resume, and the user's handler would have to wait.
        signal.siginterrupt(signal.SIGTERM, True)

    @property
    def displaced(self) -> bool:
        """Whether the user has set a SIGTERM handler since, which took the place of ours."""
        return self._sigterm is not None and signal.getsignal(signal.SIGTERM) != self._handler

    def release_sigterm(self) -> bool:
        """Give SIGTERM back. That puts back the handler of our time, so a later one is set again."""
        handler, displaced = signal.getsignal(signal.SIGTERM), self.displaced
        if self._sigterm is None or (
            displaced and threading.current_thread() is not threading.main_thread()
        ):
            return False
        faulthandler.unregister(signal.SIGTERM)
        if displaced and handler is not None:
            signal.signal(signal.SIGTERM, handler)
        return True

    def follow_sigterm(self) -> None:
        """Get in front of the user's new handler."""
        if self.displaced and self.release_sigterm():
            self._register()

    def _close(self) -> None:
        forked = self._pid != os.getpid()
        faulthandler.disable()
        if self._theirs is not None:
            with suppress(OSError, ValueError):
                _enable(self._theirs)
        self._fatal.close(forked)
        if self._sigterm and self.release_sigterm():
            self._sigterm.close(forked)
