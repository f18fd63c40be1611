"""Tells a hang from a pause, by watching where the training thread is while no step comes."""

from __future__ import annotations

import dis
import linecache
import re
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from pulsegrad._private.python import stack_of
from pulsegrad._private.pytorch import before_compiling, compiled_forward
from pulsegrad._util.text import duration
from pulsegrad.records import Finding, Severity
from pulsegrad.report.death import LIBRARY

Place = tuple[CodeType, int]
_Stack = tuple[tuple[int, int], ...]
"""Each frame's line and the id of its code. Code that torch.compile rewrote may have no hash."""
_PAUSES = 10
_FEW = 3
"""A thread that is seen at no more places than this is standing still, or polling."""
_SLOW_WORK = (
    "/_dynamo/convert_frame",
    "/_inductor/",
    "/torch/serialization.py",
    "/torch/distributed/checkpoint/",
    "/torch/distributed/rendezvous.py",
    "/safetensors/",
)
_SAVING = ("save", "upload", "push_to_hub", "checkpoint", "ckpt")
_EVALUATING = re.compile(r"(^|_)(eval|validat)")
_COLLECTIVE = re.compile(r"/torch/(distributed|nn/parallel)/")
_WAITING_FOR_A_PERSON = ("/pdb.py", "/bdb.py", "pydevd")


def _in_one_loop(code: CodeType, first: int, second: int) -> bool:
    """Whether a jump backwards spans both instructions."""
    jumps = (i for i in dis.get_instructions(code) if "BACKWARD" in i.opname)
    return any(i.argval <= min(first, second) and max(first, second) <= i.offset for i in jumps)


def _interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive) or "ipykernel" in sys.modules


def _is_slow_work(frame: FrameType) -> bool:
    file = frame.f_code.co_filename.replace("\\", "/")
    recomputes = "/torch/utils/" in file or "checkpoint_wrapper" in file
    return any(sign in file for sign in _SLOW_WORK) or (
        not recomputes and _only_saves(frame.f_code.co_name)
    )


def _only_saves(function: str) -> bool:
    """One such as Trainer's ``_maybe_log_save_evaluate`` saves through another, whose name tells."""
    return any(word in function for word in _SAVING) and not _EVALUATING.search(function)


def _waits_for_a_person(frames: list[FrameType]) -> bool:
    line = linecache.getline(frames[0].f_code.co_filename, frames[0].f_lineno or 0)
    return bool(re.search(r"(?<![\w.])input\(", line)) or any(
        sign in frame.f_code.co_filename for frame in frames for sign in _WAITING_FOR_A_PERSON
    )


class _Tripwire:
    """Hears a thread call any module. A validation pass may do little but wait for its data.

    Its hook would make compiled code compile again. There, only the calls that capture hears count.
    """

    def __init__(self, thread: int) -> None:
        self.tripped, self._thread = False, thread
        self._handle = register_module_forward_pre_hook(self._called)

    def _called(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            self.tripped = True
            self.remove()

    def remove(self) -> None:
        self._handle.remove()


class Stall:
    """Decides whether a wait for the next step is a hang, and words the ``stall`` finding.

    The training thread calls ``mark``. The guard's thread calls ``look`` and ``moved``.
    """

    def __init__(self, floor: float) -> None:
        self.floor = floor
        self.open: Finding | None = None
        self._usual = self._first = 0.0
        """The longest standstill that was no stall, and the time that the first step took."""
        self._loop: list[Place] = []
        self._first_seen: dict[_Stack, float] = {}
        """Where the thread has stood lately, each with the time on ``_clock`` when it came."""
        self._clock = self._stillest = 0.0
        self._wire: _Tripwire | None = None
        self._may_wire = False
        self._wiring = threading.RLock()

    def keep_from_compiler(self, undo: ExitStack) -> None:
        """Allow tripwires until torch.compile begins. It raises if a hook goes while it traces."""
        self._may_wire = before_compiling(undo, self._before_compiling)

    def _before_compiling(self) -> None:
        with self._wiring:
            self._may_wire = False
            self._remove_wire()

    def _add_wire(self, thread: int) -> None:
        with self._wiring:
            if self._may_wire and not (self._wire or compiled_forward()):
                self._wire = _Tripwire(thread)

    def _remove_wire(self) -> None:
        with self._wiring:
            wire, self._wire = self._wire, None
            if wire:
                wire.remove()

    def mark(self) -> None:
        """Remember the way to a step, up to the script or notebook cell."""
        self._loop = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            self._loop.append((frame.f_code, frame.f_lasti))
            frame = None if frame.f_code.co_name == "<module>" else frame.f_back

    def rest(self) -> None:
        """The thread is not standing still."""
        self._first_seen = {}
        self._remove_wire()

    def moved(self, step: int, first: bool) -> Finding | None:
        """Steps have come again. Returns the end of a stall, if there was one."""
        ended, stillest, self.open, self._stillest = self.open, self._stillest, None, 0.0
        self.rest()
        self._first = stillest if first else 0.0
        if ended is None:
            self._usual = self._usual if first else max(self._usual, stillest)
            return None
        return Finding(
            "stall", ended.severity, ended.step, ended.message, last_step=step, resolved=True
        )

    def _standstill(self, frames: list[FrameType], elapsed: float) -> float:
        """Seconds since the thread first came to this place, if it has gone to few others.

        A new place starts at zero, so a long save is not charged to the work that follows it.
        """
        stack = tuple((id(frame.f_code), frame.f_lineno) for frame in frames)
        came = self._first_seen.setdefault(stack, self._clock)
        self._clock += elapsed
        if len(self._first_seen) > _FEW or ((wire := self._wire) and wire.tripped):
            self.rest()
            return 0.0
        return self._clock - came

    def look(self, thread: int, elapsed: float, step: int, timeout: float | None) -> Finding | None:
        """No step has come in the last ``elapsed`` seconds. Returns a stall as it is recognised."""
        frames = stack_of(thread)
        if self.open or not frames:
            return None
        still = self._standstill(frames, elapsed)
        # What encloses the loop says nothing of this pause, whatever it is called.
        enclosing = {id(code) for code, _ in self._loop}
        busy = any(_is_slow_work(frame) for frame in frames if id(frame.f_code) not in enclosing)
        limit = max(self.floor, _PAUSES * self._usual, 2 * self._first)
        limit = max(limit, _PAUSES * self.floor) if busy else limit
        limit = min(limit, timeout * (2 if busy else 1) / 3) if timeout else limit
        self._stillest = self._stillest if busy else max(self._stillest, still)
        if still < limit:
            if still > limit / 4 and not busy:
                self._add_wire(thread)
            return None
        self.rest()
        file = frames[0].f_code.co_filename.replace("\\", "/")
        now = {id(frame.f_code): frame.f_lasti for frame in frames}
        # The first backward pass of a distributed job waits for the other ranks too.
        training = bool(_COLLECTIVE.search(file) or (timeout and "/torch/autograd/" in file))
        training |= any(
            id(code) in now and _in_one_loop(code, now[id(code)], at) for code, at in self._loop
        )
        if _waits_for_a_person(frames) or not (training or (self._loop and not _interactive())):
            self._stillest = 0.0
            return None
        own = next((f for f in frames if not LIBRARY.search(f.f_code.co_filename)), frames[0])
        where = f"{Path(own.f_code.co_filename).name}:{own.f_lineno} in {own.f_code.co_name}"
        self.open = Finding(
            "stall",
            Severity.WARNING if training else Severity.INFO,
            step,
            f"No step {f'since step {step:,}' if step else 'yet'}: the training thread has stood "
            f"at {where} for {duration(still)}{'' if training else ', outside the training loop'}.",
            evidence={"seconds": still, "longest_pause": self._usual},
        )
        return self.open
