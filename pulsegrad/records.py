"""Plain, immutable data about runs and findings. Statistics live in ``pulsegrad.window``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

ROOT = "(root)"
"""Our name for the model itself, since an empty module name marks a run-level value."""

ConfigValue = str | int | float | bool | None | list[str | int | float | bool | None]
"""One hyperparameter."""


def title_from(kind: str) -> str:
    """The title of a kind that declares none: "High loss" for ``high_loss``."""
    words = kind.replace("_", " ").strip() or kind
    return words[0].upper() + words[1:]


class Severity(StrEnum):
    """How much a finding matters. Compare severities by ``rank``."""

    INFO = "info"
    WARNING = "warning"
    """A careful engineer would change something."""
    CRITICAL = "critical"
    """The run is damaged."""

    @property
    def rank(self) -> int:
        """0 for info, 1 for warning, 2 for critical."""
        return ("info", "warning", "critical").index(self)


class Status(StrEnum):
    """Whether a run is going, or how it ended."""

    RUNNING = "running"
    COMPLETED = "completed"
    CRASHED = "crashed"
    INTERRUPTED = "interrupted"
    TERMINATED = "terminated"
    ABORTED = "aborted"
    KILLED = "killed"
    ENDED = "ended"
    """It is over, and whether by an error that was caught could not be seen."""


class Change(StrEnum):
    """What has just happened to a finding."""

    OPENED = "opened"
    CHANGED = "changed"
    RESOLVED = "resolved"


class Outcome(StrEnum):
    """What came of looking for one kind of finding."""

    PASSED = "passed"
    FAILED = "failed"
    NOT_APPLICABLE = "not_applicable"
    """The run has nothing that could go wrong in this way, or is too short to tell."""
    COULD_NOT_CHECK = "could_not_check"
    """It may have gone wrong unseen."""


@dataclass(frozen=True, init=False)
class Finding:
    """One trouble: what it is, where, since when, and what to try."""

    kind: str
    severity: Severity
    step: int
    """The step at which it began."""
    message: str
    last_step: int
    module: str | None
    """Where to look first; None when the trouble has no place in the model."""
    modules: tuple[str, ...]
    """All that are affected, ``module`` included."""
    advice: str
    evidence: Mapping[str, float]
    resolved: bool
    stat: str | None
    """The statistic whose chart shows it best."""
    id: str
    """Given by the core, like ``caused_by``."""
    caused_by: str | None
    title: str
    """A few plain words. By default its kind's, or else made from the kind's name."""
    source: str | None
    """``path:line`` in the user's code."""
    rows: tuple[int, ...]
    """Indices into the data set, worst first; empty if unknown."""

    def __init__(
        self,
        kind: str,
        severity: Severity | str,
        step: int,
        message: str,
        *,
        last_step: int | None = None,
        module: str | None = None,
        modules: tuple[str, ...] | list[str] = (),
        advice: str = "",
        evidence: Mapping[str, float] | None = None,
        resolved: bool = False,
        stat: str | None = None,
        id: str = "",
        caused_by: str | None = None,
        title: str = "",
        source: str | None = None,
        rows: Iterable[int] = (),
    ) -> None:
        if severity not in tuple(Severity):
            raise ValueError(f"severity must be info, warning or critical, not {severity!r}")
        if not isinstance(kind, str) or not kind:
            raise ValueError(f"kind must be a name such as 'high_loss', not {kind!r}")
        if isinstance(modules, str):
            raise ValueError("modules takes a list of names; for a single one, use module=")
        if isinstance(rows, str) or not isinstance(rows, Iterable):
            raise ValueError(f"rows takes a list of indices into the data set, not {rows!r}")
        names = tuple(map(str, modules))
        module = None if module is None else str(module)
        if module is not None and module not in names:
            names = (module, *names)
        vars(self).update(
            kind=kind,
            severity=Severity(severity),
            step=int(step),
            message=str(message),
            last_step=int(step if last_step is None else last_step),
            module=module,
            modules=names,
            advice=str(advice),
            evidence={str(key): float(value) for key, value in (evidence or {}).items()},
            resolved=bool(resolved),
            stat=stat,
            id=id,
            caused_by=caused_by,
            title=str(title or title_from(kind)),
            source=str(source) if source else None,
            rows=tuple(map(int, rows)),
        )


@dataclass(frozen=True)
class Kind:
    """A catalogue entry: it explains one kind of finding to people and to the core."""

    name: str
    meaning: str
    signal: str = ""
    """What is measured, and the default at which it is reported."""
    look_alikes: str = ""
    """Healthy situations that resemble it, and other limits."""
    remedy: str = ""
    symptoms: tuple[str, ...] = ()
    """How people describe it; ``pug recommend`` matches against these."""
    explains: tuple[str, ...] = ()
    """Kinds that are folded under this one when they begin with it or after it; "*" for all."""
    title: str = ""
    """A few plain words, such as "Labels are shifted twice", for findings that bring none."""
    folds: bool = True
    """False for a kind that is always a headline, whatever may explain it."""


@dataclass(frozen=True)
class ModuleInfo:
    """What is known of one module, counting only the parameters that it owns directly."""

    name: str
    type: str
    parameters: int = 0
    """Elements. A tied parameter counts for its first owner alone."""
    trainable: int = 0
    dtype: str = ""
    """Such as "float32"; empty without parameters."""
    role: str = ""
    """linear, conv, embedding, norm, batch_norm, recurrent, attention, activation, dropout or ""."""
    adapter: str | None = None
    """For a factor of a low-rank adapter, the name of the layer that it adapts."""


@dataclass(frozen=True)
class ModelInfo:
    """The modules of a model, in the order of ``named_modules()``."""

    type: str = ""
    modules: tuple[ModuleInfo, ...] = ()
    optimizers: tuple[str, ...] = ()
    """Class names."""

    @cached_property
    def by_name(self) -> Mapping[str, ModuleInfo]:
        """The modules, keyed by name."""
        return MappingProxyType({module.name: module for module in self.modules})


@dataclass(frozen=True)
class Note:
    """Something that PulseGrad could not see or do in a run."""

    topic: str
    """"coverage" for what was not observed, "failure" for a part that was switched off."""
    subject: str
    """Such as "activations" or "sink wandb". A run has one note per topic and subject."""
    text: str
    blinds: bool = False
    """True if so much was missed that the run cannot be called healthy."""


@dataclass(frozen=True)
class Check:
    """One line of a run's checklist."""

    kind: str
    """The kind of finding that was looked for."""
    status: Outcome
    why: str = ""
    """Why it, or a part of it, was not checked. If it failed, the finding's message."""
    title: str = ""
    """The fault in a few plain words, as in ``Finding.title``."""


@dataclass(frozen=True, kw_only=True)
class JobPart:
    """An earlier run of a resumed job, as it stood when the job went on."""

    id: str
    name: str
    status: Status
    error: str | None
    started: float
    first_step: int
    last_step: int
    kept: int
    """The last step that the job built on. Later ones were lost, and taken again."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """One model's training, as it stands now."""

    id: str
    name: str
    dir: Path | None = None
    """Its folder in the store; None when the store is off."""
    status: Status = Status.RUNNING
    started: float = 0.0
    """Unix time, like ``ended``."""
    ended: float | None = None
    paused: float | None = None
    """While it is running: when its notebook cell or its trial ended, if no step has come since."""
    steps: int = 0
    """How many steps were seen."""
    last_step: int = 0
    """The number of the latest, which differs from ``steps`` in a resumed run."""
    began_at_step: int | None = None
    """The number of the first. Runs in format 1 lack it: see ``first_step``."""
    step_source: str = "count"
    """What numbers the steps: count, optimizer, user, transformers or lightning."""
    chart_offset: int = 0
    """Added to step numbers in trackers' charts: -1 under Lightning, which counts from 0."""
    label: str | None = None
    """The name given to ``watch()``; it keeps several models' keys apart in one tracker run."""
    tags: tuple[str, ...] = ()
    model: ModelInfo = ModelInfo()
    host: str = ""
    pid: int = 0
    command: str = ""
    rank: int = 0
    world_size: int = 1
    group: str | None = None
    """Shared by the runs of one job's ranks."""
    loss_is_local: bool = False
    """True when the loss is this rank's own, not the job's mean."""
    error: str | None = None
    """One line on how it ended, such as "ValueError: bad batch"."""
    artifacts: Mapping[str, str] = field(default_factory=dict)
    """Paths of evidence: "stacks", "trace", "traceback" and so on."""
    notes: tuple[Note, ...] = ()
    overhead: float | None = None
    """PulseGrad's own time, on all threads, as a fraction of the training time."""
    versions: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[str, ConfigValue] = field(default_factory=dict)
    """Hyperparameters, flat: nested names are joined by dots. Credentials are hidden."""
    looked_for: tuple[Check, ...] = field(default=(), repr=False)
    """What was checked and what was not, findings aside. ``StoredRun.checks`` takes them in."""
    harm: str | None = None
    """Says so, if a trouble has ended and left the loss worse than it was."""
    resumes: str | None = None
    """The id of the run that this one carries on from a checkpoint."""
    earlier: tuple[JobPart, ...] = ()
    """That run and those before it, oldest first."""
    earlier_findings: tuple[Finding, ...] = field(default=(), repr=False)
    """What was found in them. The verdict takes these in."""
    heard: tuple[str, ...] = ()
    """The statistics that were read from the user's trainer or tracker, and are not sent back."""

    @property
    def first_step(self) -> int:
        """The number of its first step."""
        return self.began_at_step or self.last_step - self.steps + 1


def checklist(run: Run, findings: Iterable[Finding]) -> list[Check]:
    """One check for each kind, the failed ones first. Any finding fails its kind's check."""
    checks = {check.kind: check for check in run.looked_for}
    for finding in findings:
        checks[finding.kind] = Check(finding.kind, Outcome.FAILED, finding.message, finding.title)
    order = (Outcome.FAILED, Outcome.COULD_NOT_CHECK, Outcome.PASSED, Outcome.NOT_APPLICABLE)
    return sorted(checks.values(), key=lambda check: (order.index(check.status), check.kind))
