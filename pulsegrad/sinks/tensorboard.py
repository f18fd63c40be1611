"""TensorBoard, through an event file of our own in ``<log dir>/pulsegrad``.

A second growing file beside the user's would freeze their curves in the legacy loader.
"""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

from pulsegrad._private.tensorboard import open_directories
from pulsegrad.records import Run
from pulsegrad.report import markdown
from pulsegrad.report.verdict import Verdict
from pulsegrad.say import say
from pulsegrad.sinks.charts import Names, Row
from pulsegrad.sinks.tracker import Destination, TrackerSink, recall, remember, require
from pulsegrad.text import encodable
from pulsegrad.window import Histogram

_FOR_EVALUATION = re.compile(r"(^|[/_-])(val|valid|validation|eval|test)$")
_OUR_REMOTE = re.compile(r"://.*/pulsegrad(/[^/]*)?$")
_LAYOUT = {"grad_norm": "Gradient norm", "update_ratio": "Update ratio", "dead_frac": "Dead units"}


class _File(Destination):
    def __init__(self, folder: str, run: Run, prefix: str) -> None:
        from tensorboard.compat.proto import event_pb2, types_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.where, self._prefix = folder, prefix
        self._event, self._string = event_pb2.Event, types_pb2.DT_STRING
        self._write: Callable[[Any], None]
        self.path: Path | None = None
        self.replaces = False
        if "://" in folder:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            self._writer = EventFileWriter(folder, filename_suffix=f".{run.id}")
            self._write = self._writer.add_event
        else:  # These two, unlike the writers above them, do not try to import TensorFlow.
            os.makedirs(folder, exist_ok=True)
            self.path = Path(
                folder,
                f"events.out.tfevents.{int(time.time())}.{time.time_ns() % 10**9:09}.{run.id}",
            )
            self._writer = RecordWriter(open(self.path, "wb"))  # noqa: SIM115
            self._write = lambda event: self._writer.write(event.SerializeToString())
            self._write(self._event(wall_time=time.time(), file_version="brain.Event:2"))
        self._layout()

    def _text(self, tag: str, plugin: str, content: bytes, step: int) -> None:
        event = self._event(wall_time=time.time(), step=step)
        value = event.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = plugin
        value.tensor.dtype = self._string
        value.tensor.string_val.append(content)
        self._write(event)
        self._writer.flush()

    def _layout(self) -> None:
        from tensorboard.plugins.custom_scalar import layout_pb2

        layout = layout_pb2.Layout()
        category = layout.category.add(title=self._prefix)
        for stat, title in _LAYOUT.items():
            category.chart.add(title=title).multiline.tag.append(
                f"^{re.escape(self._prefix)}_{stat}/"
            )
        self._text("custom_scalars__config__", "custom_scalars", layout.SerializeToString(), 0)

    def points(self, run: Run, rows: list[Row], urgent: bool) -> int:
        for row in rows:
            event = self._event(wall_time=row.time or time.time(), step=row.step + run.chart_offset)
            for key, value in row.values.items():
                event.summary.value.add(tag=key, simple_value=value)
            for key, item in row.histograms.items():
                event.summary.value.add(tag=key, histo=_histogram(item))
            self._write(event)
        self._writer.flush()
        return len(rows)

    def status(self, run: Run, verdict: Verdict, overall: str) -> None:
        text = encodable(markdown.document(run, verdict.ordered)).encode()
        self._text(
            f"{self._prefix}/findings", "text", text, max(0, run.last_step + run.chart_offset)
        )

    def close(self, run: Run) -> None:
        self._writer.close()
        for older in (
            self.path.parent.glob(f"events.out.tfevents.*.{run.id}")
            if self.path and self.replaces
            else ()
        ):
            if older != self.path:
                older.unlink()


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


def _users_directory() -> str | None:
    """The newest open writer's, leaving aside those for evaluation and for ``add_scalars``."""
    found = [folder for folder in open_directories() if not _OUR_REMOTE.search(folder)]
    tops = [
        folder for folder in found if not any(folder.startswith(f"{other}/") for other in found)
    ]
    training = [folder for folder in tops if not _FOR_EVALUATION.search(folder)]
    return (training or tops)[-1] if tops else None


class TensorBoardSink(TrackerSink):
    """Joins the log directory of the trainer's logger, or of the user's open ``SummaryWriter``."""

    name = "tensorboard"
    writing: ClassVar[bool] = False
    """Whether any instance has a file, which W&B's ``sync_tensorboard`` would take in."""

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
        self._found: dict[str, tuple[float, str | None]] = {}

    @classmethod
    def in_use(cls) -> bool:
        return "torch.utils.tensorboard" in sys.modules or "tensorboardX" in sys.modules

    def pulsegrad_bind(self, run: Run, trainer: object | None) -> object:
        if self._given:
            return self._given
        due, folder = self._found.get(run.id, (0.0, None))
        if folder is None or time.monotonic() > due:
            loggers = [
                x for x in getattr(trainer, "loggers", ()) if "TensorBoard" in type(x).__name__
            ]
            latest = (folder or loggers[0].log_dir) if loggers else _users_directory()
            folder = _absolute(latest) if latest else folder
            self._found[run.id] = time.monotonic() + 0.2, folder
        return folder

    def _file(self, run: Run, log_dir: str, prefix: str) -> _File:
        part = prefix.removeprefix("pulsegrad").removeprefix("_")
        remember(run, "tensorboard", log_dir=log_dir, prefix=prefix)
        return _File("/".join(filter(None, (log_dir.rstrip("/"), "pulsegrad", part))), run, prefix)

    def _own(self, run: Run) -> str:
        return os.path.join(self._default, f"{Names()(run.name)}-{run.id}")

    def open(self, run: Run, binding: Any, prefix: str) -> Destination | None:
        file = self._file(run, binding or self._own(run), prefix)
        TensorBoardSink.writing = True
        if binding is None:
            say(f"no TensorBoard writer was open, so findings go to {file.where}")
        return file

    def reopen(self, run: Run) -> tuple[Destination, str]:
        """A new file, which takes the place of this run's earlier ones in that directory."""
        known = recall(run, "tensorboard")
        prefix = known.get("prefix", "pulsegrad")
        file = self._file(run, self._given or known.get("log_dir") or self._own(run), prefix)
        file.replaces = True
        return file, prefix


def _absolute(folder: str) -> str:
    return folder if "://" in folder else os.path.abspath(folder)
