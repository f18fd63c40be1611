"""Tells a hang from a pause, by watching where the training thread is while no step comes."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from pulsegrad._private.python import frame_of
from pulsegrad.records import Finding, Severity
from pulsegrad.text import duration

Place = tuple[CodeType, int]
_PAUSES = 10
_FEW = 3
"""A thread that is seen at no more places than this is standing still, or polling."""
_SLOW_WORK = (
    "/_dynamo/convert_frame",
    "/_inductor/",
    "/serialization.py",
    "/checkpoint/",
    "/safetensors/",
)
_SAVING = ("save", "upload", "push_to_hub")
_WAITING_FOR_A_PERSON = ("/pdb.py", "/bdb.py", "pydevd")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _in_one_loop(code: CodeType, first: int, second: int) -> bool:
    """Whether a jump backwards spans both instructions."""
    jumps = (i for i in dis.get_instructions(code) if "BACKWARD" in i.opname)
    return any(i.argval <= min(first, second) and max(first, second) <= i.offset for i in jumps)


def _interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive) or "ipykernel" in sys.modules


class Stall:
    """``mark`` is for the training thread, and ``look`` for the guard's."""

    def __init__(self, floor: float) -> None:
        self.floor = floor
        self.longest = 0.0
        """The longest pause between steps that was no stall."""
        self.open: Finding | None = None
        self._loop: list[Place] = []
        self._places: set[Place] = set()
        self._still = 0.0

    def mark(self) -> None:
        """Remember the way to a step, up to the script or notebook cell."""
        self._loop = []
        for frame in _stack(sys._getframe()):
            self._loop.append((frame.f_code, frame.f_lasti))
            if frame.f_code.co_name == "<module>":
                break

    def moved(self, pause: float, step: int) -> Finding | None:
        """Steps have come again. Returns the end of a stall, if there was one."""
        ended, self.open, self._still = self.open, None, 0.0
        self._places.clear()
        if ended is None:
            self.longest = max(self.longest, pause)
            return None
        return Finding(
            "stall", ended.severity, ended.step, ended.message, last_step=step, resolved=True
        )

    def look(self, thread: int, elapsed: float, step: int, timeout: float | None) -> Finding | None:
        """No step has come in the last ``elapsed`` seconds. Returns a stall as it is recognised."""
        frames = list(_stack(frame_of(thread)))
        if self.open or not frames:
            return None
        self._places.add((frames[0].f_code, frames[0].f_lineno))
        self._still += elapsed
        if len(self._places) > _FEW:
            self._places, self._still = set(), 0.0
        limit = max(self.floor, _PAUSES * self.longest)
        if self._still < min(limit, timeout / 3 if timeout else limit):
            return None
        files = [frame.f_code.co_filename.replace("\\", "/") for frame in frames]
        busy = any(sign in file for file in files for sign in _SLOW_WORK)
        busy |= any(word in frame.f_code.co_name for frame in frames for word in _SAVING)
        collective = "/torch/distributed/" in files[0] or "/torch/nn/parallel/" in files[0]
        now = {frame.f_code: frame.f_lasti for frame in frames}
        in_loop = any(code in now and _in_one_loop(code, now[code], at) for code, at in self._loop)
        if (
            (busy and self._still < _PAUSES * limit)
            or any(sign in file for file in files for sign in _WAITING_FOR_A_PERSON)
            or not (in_loop or collective or (self._loop and not _interactive()))
        ):
            return None
        where = f"{files[0].rpartition('/')[2]}:{frames[0].f_lineno} in {frames[0].f_code.co_name}"
        self.open = Finding(
            "stall",
            Severity.WARNING if in_loop or collective else Severity.INFO,
            step,
            f"No step since step {step:,}: the training thread has stood at {where} for "
            f"{duration(self._still)}"
            + ("." if in_loop or collective else ", outside the training loop."),
            evidence={"seconds": self._still, "longest_pause": self.longest},
        )
        return self.open
