"""TensorBoard, through an event file of our own in ``<log dir>/pulsegrad``.

A second growing file beside the user's would freeze their curves in the legacy loader.
"""

from __future__ import annotations

import os
import re
import sys
import threading
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pulsegrad._private.tensorboard import open_directories
from pulsegrad._util.console import say
from pulsegrad._util.text import encodable
from pulsegrad.records import Run, Status
from pulsegrad.report import markdown
from pulsegrad.report.verdict import Verdict
from pulsegrad.sinks.tracker.base import TrackerSink, recall, remember, require
from pulsegrad.sinks.tracker.charts import Names, Row, axis
from pulsegrad.sinks.tracker.delivery import Destination
from pulsegrad.window import Histogram

_STEM = "events.out.tfevents"
_TOP_GROUP = "_health"
"""The Text tab opens only its first two groups, which ``Trainer`` fills. An underscore sorts first."""
_BATCH = 100
_LOOK_SECONDS = 0.2
_FOR_EVALUATION = re.compile(r"(^|[/_-])(val|valid|validation|eval|test)$")
_OUR_REMOTE = re.compile(r"://.*/pulsegrad(/[^/]*)?$")
_LAYOUT = {"grad_norm": "Gradient norm", "update_ratio": "Update ratio", "dead_frac": "Dead units"}


class _LocalFile:
    """An event file on a local disk, which stays readable when the disk fills up.

    Readers stop at half a record, so after a failed write this goes on at the byte where that ended.
    """

    def __init__(self, path: Path) -> None:
        # Unlike the writers above it, this one does not try to import TensorFlow.
        from tensorboard.summary.writer.record_writer import RecordWriter

        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self._pending = bytearray()
        self._records = RecordWriter(SimpleNamespace(write=self._pending.extend))

    def add_event(self, event: Any) -> None:
        self._records.write(event.SerializeToString())

    def flush(self) -> None:
        while self._pending:
            del self._pending[: self._file.write(bytes(self._pending))]

    def close(self) -> None:
        with self._file:
            self.flush()


class _Log(Destination):
    """Writes one run's charts and findings into one event file."""

    def __init__(self, folder: str, run: Run, prefix: str) -> None:
        from tensorboard.compat.proto import event_pb2, types_pb2

        self.where, self._prefix = folder, prefix
        self._event, self._string = event_pb2.Event, types_pb2.DT_STRING
        self._writer: Any
        self._last_texts: dict[str, tuple[bytes, int]] = {}
        self.replaces: list[Path] = []
        """Files to remove once this one is whole."""
        if "://" in folder:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            self._writer = EventFileWriter(folder, filename_suffix=f".{run.id}")
        else:
            # With no host in its name, W&B's sync_tensorboard makes no rows of the user's from it.
            seconds, rest = divmod(time.time_ns(), 10**9)
            self._writer = _LocalFile(Path(folder, f"{_STEM}.{seconds}.{rest:09}.{run.id}"))
            self._writer.add_event(self._event(wall_time=seconds, file_version="brain.Event:2"))
        self._layout()

    def _text(self, tag: str, plugin: str, content: bytes, step: int) -> None:
        event = self._event(wall_time=time.time(), step=step)
        value = event.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = plugin
        value.tensor.dtype = self._string
        value.tensor.string_val.append(content)
        self._writer.add_event(event)

    def _layout(self) -> None:
        from tensorboard.plugins.custom_scalar import layout_pb2

        layout = layout_pb2.Layout()
        category = layout.category.add(title=self._prefix)
        for stat, title in _LAYOUT.items():
            category.chart.add(title=title).multiline.tag.append(
                f"^{re.escape(self._prefix)}_{stat}/"
            )
        self._text("custom_scalars__config__", "custom_scalars", layout.SerializeToString(), 0)

    def points(self, run: Run, rows: list[Row], urgent: bool) -> None:
        self._writer.flush()  # While the disk is full, take on nothing more.
        for row in rows[:_BATCH]:
            event = self._event(wall_time=row.time or time.time(), step=axis(run, row.step))
            for key, value in row.values.items():
                event.summary.value.add(tag=key, simple_value=value)
            for key, item in row.histograms.items():
                event.summary.value.add(tag=key, histo=_histogram(item))
            self._writer.add_event(event)
        del rows[:_BATCH]
        self._writer.flush()

    def status(self, run: Run, verdict: Verdict, overall: Verdict) -> None:
        self._writer.flush()
        texts = {
            f"{_TOP_GROUP}/{self._prefix}": markdown.summary(run, verdict),
            f"{self._prefix}/findings": markdown.document(run, verdict),
        }
        for tag, text in texts.items():
            entry = encodable(text).encode(), axis(run, run.last_step)
            if self._last_texts.get(tag) != entry:
                self._text(tag, "text", *entry)
                self._last_texts[tag] = entry

    def close(self, run: Run) -> None:
        self._writer.close()
        for older in self.replaces:
            older.unlink(missing_ok=True)


def _histogram(item: Histogram) -> dict[str, Any]:
    middles = [(low + high) / 2 for low, high in pairwise(item.edges)]
    return {
        "min": item.edges[0],
        "max": item.edges[-1],
        "num": sum(item.counts),
        "sum": sum(n * x for n, x in zip(item.counts, middles, strict=True)),
        "sum_squares": sum(n * x * x for n, x in zip(item.counts, middles, strict=True)),
        "bucket_limit": item.edges[1:],
        "bucket": item.counts,
    }


def _users_directories() -> list[str]:
    """Those of open writers, oldest first, leaving aside any for evaluation or ``add_scalars``."""
    found = [folder for folder in open_directories() if not _OUR_REMOTE.search(folder)]
    tops = [
        folder for folder in found if not any(folder.startswith(f"{other}/") for other in found)
    ]
    training = [folder for folder in tops if not _FOR_EVALUATION.search(folder)]
    return training or tops


class TensorBoardSink(TrackerSink):
    """Writes statistics to TensorBoard as scalars and histograms, and findings as text.

    It uses the log directory of the trainer's logger, or of the user's open ``SummaryWriter``.
    """

    name = "tensorboard"

    def __init__(
        self,
        log_dir: str | None = None,
        modules: Sequence[str] = (),
        every: int | None = None,
        own_run: bool = True,
    ) -> None:
        super().__init__(modules, every, own_run)
        require("tensorboard.summary.writer.record_writer", "tensorboard")
        self._given = None if log_dir is None else _absolute(os.path.expanduser(log_dir))
        self._default = os.path.abspath("runs")
        self._found: dict[str, tuple[float, int, str | None]] = {}
        self._known_writers: set[str] = set()

    @classmethod
    def in_use(cls) -> bool:
        return "torch.utils.tensorboard" in sys.modules or "tensorboardX" in sys.modules

    def pulsegrad_bind(self, run: Run, trainer: object | None) -> object:
        if self._given:
            return self._given
        due, threads, folder = self._found.get(run.id, (0.0, 0, None))
        # Each writer has a thread.
        if threads != (threads := threading.active_count()) or time.monotonic() > due:
            loggers = [x for x in getattr(trainer, "loggers", ()) if _is_tensorboard(x)]
            latest = (folder or loggers[0].log_dir) if loggers else self._choose()
            folder = _absolute(latest) if latest else folder
            self._found[run.id] = time.monotonic() + _LOOK_SECONDS, threads, folder
        return folder

    def _choose(self) -> str | None:
        """The newest. Writers of earlier trainings are often left open, so they raise no doubt."""
        found = _users_directories()
        if len(set(found) - self._known_writers) > 1:
            self.say_guessed(found[-1], "TensorBoard writer")
        self._known_writers = set(found)
        return found[-1] if found else None

    def _own(self, run: Run) -> str:
        return os.path.join(self._default, f"{Names()(run.name)}-{run.id}")

    def open(self, run: Run, binding: Any, prefix: str) -> Destination | None:
        log_dir = binding or self._own(run)
        remember(run, "tensorboard", log_dir=log_dir, prefix=prefix)
        log = _Log(_folder(log_dir, prefix), run, prefix)
        if binding is None:
            say(f"no TensorBoard writer was open, so findings go to {log.where}")
        return log

    def reopen(self, run: Run) -> tuple[Destination, str] | str:
        """A new file, which takes the place of this run's earlier ones in that directory."""
        known = recall(run, "tensorboard")
        prefix = known.get("prefix", "pulsegrad")
        log_dir = self._given or known.get("log_dir") or self._own(run)
        folder, ours = _folder(log_dir, prefix), f"{_STEM}.*.{run.id}"
        files = {*Path(folder).glob(f"{_STEM}.*")}
        if log_dir != known.get("log_dir") and files and not files & {*Path(folder).glob(ours)}:
            folder += f"/{Names()(run.name)}-{run.id}"  # Its points would replace another run's.
        elif not known or known.get("synced"):
            remember(run, "tensorboard", log_dir=log_dir, prefix=prefix, synced=True)
        elif run.status is Status.RUNNING and log_dir == known["log_dir"]:
            return f"{folder} (the run is still writing there itself)"
        older = list(Path(folder).glob(ours))
        log = _Log(folder, run, prefix)
        log.replaces = older
        return log, prefix


def _is_tensorboard(logger: object) -> bool:
    return any(cls.__name__ == "TensorBoardLogger" for cls in type(logger).__mro__)


def _folder(log_dir: str, prefix: str) -> str:
    part = prefix.removeprefix("pulsegrad").removeprefix("_")
    return "/".join(filter(None, (log_dir.rstrip("/"), "pulsegrad", part)))


def _absolute(folder: str) -> str:
    return folder if "://" in folder else os.path.abspath(folder)
