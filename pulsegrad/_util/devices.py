"""Tells an accelerator's errors from our own, without importing torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_PREFIXES = ("CUDA error", "HIP error")
"""Before torch 2.8 these errors have no class of their own."""


def is_device_error(error: BaseException) -> bool:
    """Whether a kernel has failed. That surfaces in any later call, whoever launched the kernel."""
    if type(error).__name__ == "AcceleratorError":
        return True
    return isinstance(error, RuntimeError) and str(error).startswith(_PREFIXES)


@contextmanager
def unless_device_fails() -> Iterator[None]:
    """A device's error ends the block quietly, since the loop will meet it by itself."""
    try:
        yield
    except RuntimeError as error:
        if not is_device_error(error):
            raise
