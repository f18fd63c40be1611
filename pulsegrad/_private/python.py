"""The private names of Python's own library that we rely on."""

from __future__ import annotations

import _sitebuiltins
import _thread
import atexit
import ctypes
import faulthandler
import gc
import multiprocessing
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import IOBase
from itertools import chain, compress, starmap, takewhile
from multiprocessing import util
from operator import attrgetter, gt, methodcaller
from types import FrameType
from typing import Any

Quitter = _sitebuiltins.Quitter
"""The class of the built-in ``exit`` and ``quit``."""
_callbacks: list[Callable[[bool], None]] = []
_registered: list[bool] = []


def _run(last_chance: bool) -> None:
    for callback in list(_callbacks):
        callback(last_chance)


def at_exit(callback: Callable[[bool], None]) -> Callable[[], None]:
    """Call back when the main thread ends, and with True when all have. Returns a way to cancel.

    The first moment comes before trackers' own exit handlers, and while threads can still start.
    It also comes in a ``multiprocessing`` child, where ``atexit`` does not.
    """
    if not _registered:
        _registered.append(True)
        atexit.register(_run, True)
        with suppress(AttributeError, RuntimeError):
            threading._register_atexit(partial(_run, False))  # type: ignore[attr-defined]
    _callbacks.append(callback)
    return partial(_callbacks.remove, callback)


def is_importing_for_spawn() -> bool:
    """Whether this is a spawned child that is still running its parent's top-level code."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def child_exit_code() -> int | None:
    """While a ``multiprocessing`` child ends, the code that it is about to exit with."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "_bootstrap" and "exitcode" in frame.f_code.co_varnames:
            return frame.f_locals.get("exitcode")
    return None


def when_child_ends(callback: Callable[[BaseException | None], None]) -> Callable[[], None]:
    """``multiprocessing`` swallows a child's exception, but runs finalizers as it passes."""
    if multiprocessing.parent_process() is None:
        return lambda: None
    return util.Finalize(None, lambda: callback(sys.exc_info()[1]), exitpriority=100).cancel


def stack_of(thread: int) -> list[FrameType]:
    """What another thread is running now, innermost first.

    Python 3.11 may collect garbage while it makes a frame object. If that lets the thread run on,
    freed memory is read, or the process deadlocks (CPython's gh-106883). So the collector is
    paused, and all in one call to C, so that no other thread can see or undo the pause.
    """
    frames: list[Any] = []
    collecting: list[bool] = []
    once = [()]
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, once))
    callers = map(attrgetter("f_back"), takewhile(bool, frames))
    resume = starmap(gc.enable, compress(once, collecting))
    pause = chain(map(collecting.append, starmap(gc.isenabled, once)), starmap(gc.disable, once))
    try:
        deque(chain(pause, map(frames.append, chain(innermost, callers)), resume), maxlen=0)
    finally:
        deque(resume, maxlen=0)  # It is spent, unless something raised.
    return frames[:-1]


def interrupt_main(number: int) -> None:
    """Have the main thread run a signal's Python handler. No system call is interrupted."""
    _thread.interrupt_main(number)  # type: ignore[arg-type]


def end_thread(thread: threading.Thread) -> None:
    """Have it raise ``SystemExit`` when it next runs Python code."""
    ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)


def _open_files() -> list[Any]:
    """At least those that faulthandler holds. From Python 3.13 on, it does not show which."""
    if sys.version_info < (3, 13):
        return [item for item in gc.get_referents(faulthandler) if hasattr(item, "fileno")]
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, IOBase)}
    return [item for item in objects if type(item) in kinds]


def released_file(release: Callable[[], object]) -> Any:
    """Call ``faulthandler.disable`` or the like, and give the file that it was writing to.

    That is the file which loses a reference. A bare descriptor is forgotten, so the answer is then
    that of stderr. It is None if the call says that there was nothing to release.
    """
    files = _open_files()
    before = list(map(sys.getrefcount, files))
    if not release():
        return None
    after = list(map(sys.getrefcount, files))
    return next(compress(files, map(gt, before, after)), 2)
