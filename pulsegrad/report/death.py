"""How a run died or where it is stuck, in plain text, for the summary, the report and trackers."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pulsegrad.records import Run, Status
from pulsegrad.store import evidence
from pulsegrad.text import duration, some

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(
    r"site-packages|dist-packages|/lib/python3|^<frozen|/pulsegrad/(capture|crash|cli|session)/"
)
_COLLECTIVE = re.compile(r"/torch/(distributed/(?!elastic|run|launch)|nn/parallel/|autograd/)")
_LARGEST_TRACE = 64 << 20


@dataclass(frozen=True)
class Death:
    """Each field is empty when there is no evidence for it."""

    how: str
    frame: str = ""
    """Where the training thread was."""
    stuck_rank: int | None = None
    ranks: str = ""
    """Which rank fell behind, and where it was."""
    unfinished: tuple[str, ...] = ()
    """The operations in flight, outermost first."""
    longest: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        """What is known, most important first."""
        lines = [self.how, self.ranks, self.frame and f"Training was at {self.frame}"]
        lines += [f"In flight: {' > '.join(self.unfinished[-3:])}"] if self.unfinished else []
        lines += [f"Longest operations: {', '.join(self.longest)}"] if self.longest else []
        return [line for line in lines if line]


def _training_stack(found: dict[str, str]) -> list[tuple[str, str, str]]:
    """File, line and function of each frame, innermost first."""
    if "traceback" in found:
        last = evidence.read_text(Path(found["traceback"])).rpartition("Traceback (most")[2]
        return _FRAME.findall(last)[::-1]
    text = evidence.read_text(Path(found["stacks"])) if "stacks" in found else ""
    threads = [_FRAME.findall(part) for part in re.split(r"(?m)^(?:Current t|T)hread 0x", text)]
    main = [frames for frames in threads if frames and "threading.py" not in frames[-1][0]]
    return (main or [frames for frames in threads if frames] or [[]])[-1]


def _place(stack: list[tuple[str, str, str]]) -> str:
    """The innermost frame of the user's own code, and what it had called."""
    if not stack:
        return ""
    own = next((frame for frame in stack if not _LIBRARY.search(frame[0])), stack[0])
    shown = [f"{os.path.basename(file)}:{line} in {name}" for file, line, name in (own, stack[0])]
    return shown[0] if own is stack[0] else f"{shown[0]}, inside {shown[1]}"


def _json(path: Path) -> Any:
    with suppress(ValueError, OSError):
        if path.stat().st_size < _LARGEST_TRACE:
            return json.loads(evidence.read_text(path), strict=False)
    return {}


def _collectives(folder: Path) -> int | None:
    status = _json(folder / evidence.FLIGHT).get("pg_status") or {}
    counts = [int(group.get("last_enqueued_collective", 0)) for group in status.values()]
    return sum(counts) if counts else None


def _laggard(folder: Path) -> tuple[int | None, str]:
    """By collectives begun; failing that, by who is outside one; failing that, by steps."""
    job = {process.rank: process.folder for process in evidence.job_of(folder)}
    if len(job) < 2:
        return None, ""
    stacks = {rank: _training_stack(evidence.artifacts(path)) for rank, path in job.items()}
    begun = {rank: _collectives(path) for rank, path in job.items()}
    waiting = {
        r: any(_COLLECTIVE.search(f[0]) for f in stack[:3]) for r, stack in stacks.items() if stack
    }
    steps = {rank: _json(path / evidence.PROGRESS).get("step") for rank, path in job.items()}
    for measure, noun in ((begun, "collective"), (waiting, ""), (steps, "step")):
        known = {rank: value for rank, value in measure.items() if value is not None}
        if len(set(known.values())) > 1:
            least, most = min(known.values()), max(known.values())
            behind = [rank for rank, value in known.items() if value == least]
            why = (
                f"at {noun} {least} while others reached {most}"
                if noun
                else "while others waited for it"
            )
            where = f"; it was at {place}" if (place := _place(stacks[behind[0]])) else ""
            return behind[
                0
            ], f"Rank {some([str(rank) for rank in behind])} fell behind, {why}{where}"
    return None, ""


def _operations(path: Path) -> tuple[tuple[str, ...], tuple[str, ...]]:
    events = [
        e
        for e in _json(path).get("traceEvents", ())
        if e.get("cat") in ("cpu_op", "user_annotation")
    ]
    open_ = [event for event in events if event.get("args", {}).get("finished") is False]
    longest: Counter[str] = Counter()
    for event in events:
        longest[event["name"]] = max(longest[event["name"]], event.get("dur", 0))
    return (
        tuple(event["name"] for event in sorted(open_, key=lambda event: event["ts"])),
        tuple(f"{name} {duration(span / 1e6)}" for name, span in longest.most_common(3)),
    )


def describe(run: Run) -> Death | None:
    """The account of a run that ended badly or has stalled; None for any other."""
    found = dict(run.artifacts)
    stalled = run.status is Status.RUNNING and found.get("stacks", "").endswith(evidence.STALL)
    if stalled:  # The stacks are of the present only if the run has not stepped since.
        database = evidence.written(run.dir / "run.sqlite-wal") if run.dir else 0.0
        stalled = evidence.written(Path(found["stacks"])) > database - 5
    if run.status in (Status.RUNNING, Status.COMPLETED) and not stalled:
        return None
    when = f"after step {run.last_step:,}" if run.steps else "before the first step"
    how = f"{'Stalled' if stalled else run.status.value.capitalize()} {when}"
    laggard = _laggard(Path(found["evidence"])) if "evidence" in found else (None, "")
    operations = _operations(Path(found["trace"])) if "trace" in found else ((), ())
    return Death(
        f"{how}: {run.error}" if run.error else how,
        _place(_training_stack(found)),
        *laggard,
        *operations,
    )
