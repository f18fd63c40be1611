"""Finds the stored run that a new one resumes, and measures the seam between the two."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from pulsegrad._util.metric_names import main_validation_losses
from pulsegrad.config.check_plan import TAG
from pulsegrad.config.settings import Settings
from pulsegrad.endings import Ending
from pulsegrad.errors import SettingsError, StoreError
from pulsegrad.pipeline.feed import Bindings
from pulsegrad.records import Finding, JobPart, ModelInfo, Run, Status
from pulsegrad.report.settings import settings_of
from pulsegrad.report.story import carry_over
from pulsegrad.store import listing, paths
from pulsegrad.store.history import whole
from pulsegrad.store.reader import StoredRun
from pulsegrad.window import Event, Window

_MOST_RUNS = 300
"""So many of the latest runs are searched."""
_MOST_CANDIDATES = 20
_LOST_SECONDS, _LOST_STEPS = 5.0, 10
"""A killed run may have saved a checkpoint this far beyond its last stored step."""
_LOSSES = 30
"""The level at the seam is taken from so many losses."""
_FEWEST_WEIGHTS = 256
"""A smaller module's norm differs too much between one random start and another."""
_MOVED = 0.25
"""A module has moved if training has changed its norm by this share."""
_BACK = 0.3
"""It is back at its start if no more than this share of that move is left."""
_FITS = 0.05
"""Weights fit a run's if their norms differ by less than this share, on average."""
_trained: WeakValueDictionary[int, object] = WeakValueDictionary()


@dataclass(frozen=True)
class Link:
    """What a run takes over from the one that it resumes."""

    earlier: tuple[JobPart, ...]
    findings: tuple[Finding, ...]
    event: Event
    """The ``resumed`` event."""


def was_trained(models: Sequence[object]) -> bool:
    """Whether an earlier run of this process had one of these. From now on, one has."""
    was = any(id(model) in _trained for model in models)
    _trained.update({id(model): model for model in models})
    return was


def named_run(settings: Settings) -> Path | None:
    """The folder of the run that ``resumes=`` names. Raises ``SettingsError`` if there is none."""
    if not isinstance(settings.resumes, str):
        return None
    try:
        return listing.find(settings.dir, settings.resumes).folder
    except StoreError as error:
        raise SettingsError(f"resumes= names no stored run. {error}") from None


def tracker_runs(bindings: Bindings) -> list[str]:
    """The user's tracker runs, by their ids. A log directory says too little to count."""
    found = []
    for worker, binding in bindings.items():
        if worker.name == "mlflow" and isinstance(binding, tuple):
            found.append(f"mlflow:{binding[0]}")
        elif worker.name == "wandb" and (run_id := getattr(binding, "id", None)):
            found.append(f"wandb:{run_id}")
    return found


def _marker(tracker_run: str) -> str:
    return f"joined-{hashlib.sha256(tracker_run.encode(errors='replace')).hexdigest()[:16]}"


def mark(folder: Path, tracker_runs: Sequence[str]) -> None:
    """Leave word of the tracker runs that a run has joined, where it is found without reading it."""
    for tracker_run in tracker_runs:
        with suppress(OSError):
            paths.make_folder(folder)
            paths.write_whole(folder / _marker(tracker_run), "")


def _shape(model: ModelInfo) -> list[tuple[str, int]]:
    return [(module.name, module.parameters) for module in model.modules if module.parameters]


def _is_alike(a: ModelInfo, b: ModelInfo) -> bool:
    """A job may come back on another number of devices, and so with shards of another size."""
    return a.type == b.type and [name for name, _ in _shape(a)] == [name for name, _ in _shape(b)]


def _reaches(other: Run, step: int) -> bool:
    """Whether a run can have saved a checkpoint at this step."""
    last = other.last_step
    if other.status in (Status.KILLED, Status.ABORTED, Status.RUNNING):
        rate = other.steps / max(1.0, (other.ended or other.started) - other.started)
        last += max(_LOST_STEPS, round(rate * _LOST_SECONDS))
    # An attempt that began at the same checkpoint and died belongs to the story too.
    is_failed_attempt = bool(other.earlier) and other.status is not Status.COMPLETED
    return other.first_step - is_failed_attempt <= step <= last


def _norms(stored: StoredRun, step: int) -> tuple[int, dict[str, float]]:
    """Each module's weight norm at the last sample up to a step, and that sample's step."""
    steps = [s for s in stored.module_steps("weight_norm") if s <= step][-1:]
    table = stored.table("weight_norm", steps=steps)
    if not len(table):
        return 0, {}
    cells = zip(table.modules, table.values[0].tolist(), table.observed[0], strict=True)
    return steps[0], {name: value for name, value, is_seen in cells if is_seen}


class Seam:
    """The first steps of a run, to be laid against the run that it may resume."""

    def __init__(
        self, run: Run, window: Window, tracker_runs: Sequence[str], is_same_model: bool
    ) -> None:
        """``is_same_model`` if an earlier run of this process trained that very object."""
        self._is_same_model = is_same_model
        self._first = int(window.steps[0])
        self._run = replace(run, model=window.model)
        self._markers = [_marker(name) for name in tracker_runs]
        self._began = float(window.times[0])
        starts = [event for event in window.events if event.name == "optimizer_started"]
        self._has_state = any(event.data.get("state_steps") for event in starts)
        self._is_from_scratch = any(event.data.get("from_scratch") for event in starts)
        self._hashes = [e.data["hash"] for e in window.events if e.name == "weights_at_start"]
        self._weights = window.samples[0].modules("weight_norm") if window.samples else {}

    @property
    def is_under_way(self) -> bool:
        """Whether the run begins with steps behind it."""
        return self._first > 1 or self._has_state

    def link(self, named: Path | None, endings: Mapping[str, Ending]) -> Link | None:
        """The link to the run in that folder, or else to the likeliest one.

        ``endings`` are those of this process's runs that are over, but still stored as running.
        """
        earlier = StoredRun(named) if named else self._likeliest()
        if earlier is None:
            return None
        other = earlier.run
        kept = self._kept(earlier)
        stored = Status.KILLED if self._is_silent(other) else other.status, other.error
        status, error = endings.get(other.id, stored)
        own = JobPart(
            id=other.id,
            name=other.name,
            status=status,
            error=error,
            started=other.started,
            first_step=other.first_step,
            last_step=other.last_step,
            kept=min(other.last_step, kept),
        )
        # Where the numbering starts again, one part's steps say nothing of another's.
        limit = self._first - 1 or math.inf
        parts = (*(replace(p, kept=int(min(p.kept, limit))) for p in other.earlier), own)
        findings = carry_over(other, earlier.findings, kept)
        is_renamed = (
            not named and other.name != self._run.name and not self._shares_tracker(other.dir)
        )
        return Link(parts, findings, self._event(whole(earlier), kept, is_renamed))

    def _step_with_our_weights(self, stored: StoredRun, event: str) -> int | None:
        """The last step at which such an event of that run shows the weights that we begin with."""
        steps = [
            e.data["steps_done"] for e in stored.events(event) if e.data["hash"] in self._hashes
        ]
        return int(steps[-1]) if steps else None

    def _kept(self, stored: StoredRun) -> int:
        """The checkpoint's step. If nothing tells it, that is taken to be the run's last."""
        if self._first > 1:
            return self._first - 1
        return self._step_with_our_weights(stored, "weights_saved") or stored.run.last_step

    def _has_our_checkpoint(self, stored: StoredRun) -> bool:
        """Whether it saved that, or is an earlier attempt to go on from it."""
        may_be_attempt = self._first > 1 and stored.run.name == self._run.name
        events = ["weights_saved", "weights_at_start"] if may_be_attempt else ["weights_saved"]
        return any(self._step_with_our_weights(stored, event) for event in events)

    def _shares_tracker(self, folder: Path | None) -> bool:
        return any(folder and (folder / marker).exists() for marker in self._markers)

    def _is_silent(self, other: Run) -> bool:
        """A job that is requeued at once is back before its old host's heartbeat has aged."""
        return other.status is Status.RUNNING and not other.paused and other.host != self._run.host

    def _likeliest(self) -> StoredRun | None:
        run = self._run
        assert run.dir is not None
        is_under_way = self.is_under_way
        if self._is_from_scratch or not (is_under_way or self._markers):
            return None
        ranked = []
        for folder in listing.folders_before(run.dir)[:_MOST_RUNS]:
            shares_tracker = self._shares_tracker(folder)
            other = listing.read_entry(folder).run if shares_tracker or is_under_way else None
            if other and self._may_be(other, shares_tracker):
                with suppress(StoreError):
                    stored = StoredRun(folder)
                    if (rank := self._rank(stored, shares_tracker)) is not None:
                        ranked.append((rank, stored))
            if len(ranked) == _MOST_CANDIDATES:
                break
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def _may_be(self, other: Run, shares_tracker: bool) -> bool:
        run = self._run
        if not other.steps or (other.rank, other.label) != (run.rank, run.label):
            return False
        if TAG in other.tags:  # `pug check` stops a script before it saves.
            return False
        is_same_script = other.command.split(" ")[0] == run.command.split(" ")[0]
        if self._first > 1:
            is_kin = shares_tracker or other.name == run.name or is_same_script
            return is_kin and _reaches(other, self._first - 1)
        if self._has_state:
            return shares_tracker or other.name == run.name
        # Folds share a tracker run too, but they complete.
        return shares_tracker and other.status not in (Status.COMPLETED, Status.ENDED)

    def _rank(self, stored: StoredRun, shares_tracker: bool) -> tuple[float, ...] | None:
        """Higher is likelier. None for a run that cannot be the one."""
        run, other = self._run, stored.run
        if not _is_alike(run.model, other.model):
            return None
        if run.world_size == other.world_size and _shape(run.model) != _shape(other.model):
            return None
        is_here = (other.host, other.pid) == (run.host, run.pid)
        if other.status is Status.RUNNING:
            if not (other.paused or self._is_silent(other) or (is_here and self._first > 1)):
                return None
            last = stored.window(other.last_step, other.last_step, tables=False)
            if len(last) and last.times[-1] > self._began:
                return None
        ours, theirs = settings_of(run), settings_of(other)
        differences = sum(ours[key] != theirs[key] for key in ours.keys() & theirs.keys())
        _, norms = _norms(whole(stored), self._kept(stored))
        gaps = [
            abs(norm - self._weights[name]) / max(norm, self._weights[name], 1e-12)
            for name, norm in norms.items()
            if name in self._weights
        ]
        fits = bool(gaps) and float(np.mean(gaps)) < _FITS
        # A `step=` that counts tokens or frames begins above 1 in a fresh run too.
        origin = other.earlier[0].first_step if other.earlier else other.first_step
        if origin > 1 and not (fits or shares_tracker or self._has_state):
            return None
        is_exact, is_namesake = self._has_our_checkpoint(stored), other.name == run.name
        return shares_tracker, is_exact, is_namesake, -differences, fits, other.started

    def _event(self, job: StoredRun, kept: int, is_renamed: bool) -> Event:
        data: dict[str, str | float] = {"run": job.run.id, "from_step": kept}
        loss = job.series("loss")
        losses = loss.values[(loss.steps <= kept) & np.isfinite(loss.values)]
        moved, back = self._weights_back_at_start(job, kept)
        # Weights that are intact, in the same object or under a new name, go on to another task.
        is_new_stage = not back and (self._is_same_model or (is_renamed and moved > 0))
        if len(losses) >= 3 and not is_new_stage:
            recent = losses[-min(_LOSSES, max(3, len(losses) // 4)) :]
            data["loss_before"] = float(np.median(recent))
            data["loss_high"] = float(np.quantile(recent, 0.95))
            data["loss_noise"] = float(np.median(np.abs(np.diff(recent))))
            data["loss_start"] = float(np.median(losses[:3]))
        for name in main_validation_losses(job.run_stats())[:1]:
            series = job.series(name)
            values = np.where(
                (series.steps <= kept) & np.isfinite(series.values), series.values, np.inf
            )
            step = int(series.steps[values.argmin()]) if len(series) else 0
            then = loss.values[(loss.steps <= step) & np.isfinite(loss.values)][-_LOSSES:]
            if len(then) and np.isfinite(values.min(initial=np.inf)) and self._first > 1:
                data |= {"validation": name, "best": float(values.min()), "best_step": step}
                data["loss_at_best"] = float(then.mean())
        return Event(self._first, "resumed", tuple(back), data | {"moved": moved})

    def _weights_back_at_start(self, job: StoredRun, kept: int) -> tuple[int, list[str]]:
        """How many modules training had moved, and which of those are as they were at its start."""
        first = min(job.module_steps("weight_norm"), default=0)
        (_, start), (sampled, end) = _norms(job, first), _norms(job, kept)
        if sampled - first < (kept - first) / 2 or job.run.world_size != self._run.world_size:
            return 0, []
        moved, back = 0, []
        for module in self._run.model.modules:
            name = module.name
            is_known = name in start and name in end and name in self._weights
            if not is_known or module.trainable < _FEWEST_WEIGHTS:
                continue
            move = abs(end[name] - start[name])
            if move > _MOVED * max(start[name], end[name]):
                moved += 1
                if abs(self._weights[name] - start[name]) < _BACK * move:
                    back.append(name)
        return moved, back
