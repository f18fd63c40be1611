"""A small process beside a guarded one, for what cannot be done from inside a dying process.

It copies faulthandler's output to several files, and it ends a parent whose rescue is stuck
because the GIL is held. It is run by path, and imports nothing but the standard library.

    sidecar.py copy FD...
    sidecar.py deadline PID SECONDS STACKS SIGTERM MARKER
"""

import os
import signal
import sys
import time
from contextlib import suppress


def copy(descriptors: list[int]) -> None:
    """From standard input to each descriptor, until the parent has gone."""
    while chunk := os.read(0, 1 << 16):
        for descriptor in descriptors:
            with suppress(OSError):
                os.write(descriptor, chunk)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def deadline(parent: int, seconds: float, stacks: str, sigterm: str, marker: str) -> None:
    """The marker exists while SIGTERM is meant to be fatal, and is as long as its file then was."""
    due = None
    while os.getppid() == parent:
        if due is None and (
            _size(stacks) or (os.path.exists(marker) and _size(sigterm) > _size(marker))
        ):
            due = time.monotonic() + seconds
        if due is not None and time.monotonic() > due:
            os.kill(parent, signal.SIGKILL)
        time.sleep(0.25)


if __name__ == "__main__":
    if sys.argv[1] == "copy":
        copy([int(word) for word in sys.argv[2:]])
    else:
        deadline(int(sys.argv[2]), float(sys.argv[3]), *sys.argv[4:7])
