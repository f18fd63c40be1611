"""Every private name of TensorBoard's writers that we rely on."""

from __future__ import annotations

import os
import threading

_THREADS = ("_AsyncWriterThread", "_EventLoggerThread")


def open_directories() -> list[str]:
    """Where writers of torch and tensorboardX are open now, oldest first. Each has a thread."""
    found = []
    for thread in threading.enumerate():
        if type(thread).__name__ in _THREADS:
            writer = getattr(thread, "_record_writer", None)
            file = getattr(writer, "_writer", None)
            path = getattr(file, "filename", None) or getattr(file, "name", None)
            if path := path or getattr(writer, "_file_name", None):
                found.append(os.path.dirname(os.fsdecode(path)))
    return found
