"""How a script ends without a signal: by an exception, Ctrl-C, an exit code or ``os._exit``."""

from __future__ import annotations

import ctypes
import dis
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch

from pulsegrad._private.python import Quitter, child_exit_code, when_child_ends
from pulsegrad._util.patching import swap
from pulsegrad._util.secrets import scrub
from pulsegrad._util.text import describe
from pulsegrad.store import evidence, paths


def _reached_the_top(error: BaseException | None) -> bool:
    trace = error.__traceback__ if error else None
    return trace is not None and trace.tb_frame.f_back is None


def _was_swallowed(error: SystemExit) -> bool:
    """Its traceback may end at the last frame that caught it, so see whether that one raised it on."""
    if (trace := error.__traceback__) is None:
        return True
    frame = trace.tb_frame
    last, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    # The end of a ``finally`` or of clauses that did not match, or a bare ``raise``.
    raises_again = dis.opname[last] in ("RERAISE", "RAISE_VARARGS") and argument == 0
    return frame.f_lasti != trace.tb_lasti and not raises_again


class Endings:
    """Finds the exception that is ending the process, for the handler that runs at exit.

    Python keeps an uncaught exception of the main thread. This also notes ``sys.exit``, and the
    failure of a training thread or of a multiprocessing child, which Python does not keep.
    """

    def __init__(self, undo: ExitStack) -> None:
        self.error: BaseException | None = None
        """The latest ``sys.exit``, or what ended the training thread. A step clears it."""
        self.thread: int | None = None
        self._earlier = getattr(sys, "last_value", None)
        hook = threading.excepthook

        def noted(original: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
            def leave(*args: Any, **kwargs: Any) -> NoReturn:
                try:
                    original(*args, **kwargs)
                except SystemExit as error:
                    self.error = error
                    raise

            return leave

        def thread_failed(args: Any) -> None:
            if args.thread and args.thread.ident == self.thread:
                self.error = args.exc_value
            hook(args)

        def child_ends(error: BaseException | None) -> None:
            self.error = error or self.error

        undo.callback(when_child_ends(child_ends))
        swap(undo, sys, "exit", noted(sys.exit))
        swap(undo, Quitter, "__call__", noted(Quitter.__call__))
        swap(undo, threading, "excepthook", thread_failed)

    def cause(self) -> BaseException | None:
        """At exit: the exception that is ending the process, as far as can be seen."""
        last = getattr(sys, "last_value", None)
        if last is not self._earlier and not hasattr(sys, "ps1") and _reached_the_top(last):
            return last
        if code := child_exit_code():
            return self.error or SystemExit(code)
        is_over = isinstance(self.error, SystemExit) and _was_swallowed(self.error)
        return None if is_over else self.error


def watch_sudden_exits(
    undo: ExitStack, before_exit: Callable[[int], None], before_abort: Callable[[], None]
) -> None:
    """Call back before ``os._exit`` and ``os.abort``, in this process but not in a forked child.

    Both keep the GIL and skip every handler, so no other thread could save anything.
    """
    leave, abort, pid = os._exit, os.abort, os.getpid()

    def exit_after_saving(status: int) -> NoReturn:
        if pid == os.getpid():
            with suppress(Exception):
                before_exit(status)
        leave(status)

    def abort_after_saving() -> NoReturn:
        try:
            if pid == os.getpid():
                before_abort()
        finally:
            abort()

    swap(undo, os, "_exit", exit_after_saving)
    swap(undo, os, "abort", abort_after_saving)


def write_traceback(folder: Path, error: BaseException) -> None:
    """Keep the traceback, and for an out-of-memory error a summary of memory."""
    error = error.__context__ or error if isinstance(error, SystemExit) else error
    text = "".join(traceback.format_exception(error))
    paths.write_whole(folder / evidence.TRACEBACK, scrub(text))
    words = describe(error).lower()
    if any(sign in words for sign in ("memoryerror", "out of memory", "allocate memory")):
        lines = [describe(error), ""]
        for path, keys in (
            ("/proc/self/status", ("Vm", "Rss")),
            ("/proc/meminfo", ("Mem", "Swap")),
        ):
            lines += [
                line
                for line in evidence.read_text(Path(path)).splitlines()
                if line.startswith(keys)
            ]
        if torch.cuda.is_initialized():
            lines += ["", torch.cuda.memory_summary()]
        paths.write_whole(folder / evidence.MEMORY, "\n".join(lines) + "\n")


def record_exit_code(folders: Iterable[Path]) -> None:
    """Have glibc write the exit code into each run's folder, after Python has finished.

    ``on_exit(f, x)`` calls ``f(code, x)``, which is just what ``fputc`` takes.
    """
    with suppress(OSError, AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        on_exit = libc.on_exit
        for folder in filter(Path.is_dir, folders):
            os.close(paths.open_in_store(folder / evidence.EXIT_CODE, os.O_WRONLY | os.O_CREAT))
            if file := libc.fopen(os.fsencode(folder / evidence.EXIT_CODE), b"w"):
                on_exit(libc.fputc, ctypes.c_void_p(file))
