"""Reads back what the trackers' real clients wrote, and starts their real servers."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from tests.helpers import BIN, eventually

_BLOCK, _HEADER = 32768, 7


def _wandb_records(path):
    """A run file is a LevelDB log: 32 KiB blocks of fragments, each with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, pieces = Path(path).read_bytes(), []
    for start in range(0, len(data), _BLOCK):
        block, at = data[start : start + _BLOCK], 0 if start else _HEADER
        while len(block) - at >= _HEADER:
            length, part = struct.unpack_from("<HB", block, at + 4)
            pieces.append(block[at + _HEADER : (at := at + _HEADER + length)])
            if part in (1, 4):
                yield Record.FromString(b"".join(pieces))
                pieces = []


def wandb_runs(folder="."):
    """Each offline run's rows, summary, alerts and metric definitions, by id."""

    def decoded(items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # Older clients write the end of the file only then.
    found = {}
    for path in sorted(Path(folder).glob("**/offline-run-*/*.wandb")):
        records = list(_wandb_records(path))
        found[path.stem.removeprefix("run-")] = SimpleNamespace(
            files=path.parent / "files",
            rows=[decoded(r.history.item) for r in records if r.HasField("history")],
            summary={k: v for r in records for k, v in decoded(r.summary.update).items()},
            alerts=[r.alert for r in records if r.HasField("alert")],
            axes={r.metric.name: r.metric.step_metric for r in records if r.HasField("metric")},
        )
    return found


def tensorboard_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def tensorboard_text(folder, prefix="pulsegrad"):
    return (
        tensorboard_events(folder)
        .Tensors(f"{prefix}/findings")[-1]
        .tensor_proto.string_val[0]
        .decode()
    )


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


@contextmanager
def server(port, *command):
    """A real server on 127.0.0.1, which is killed without warning at the end."""
    words = [BIN / command[0], *command[1:], "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    variables["PATH"] = f"{BIN}{os.pathsep}{variables['PATH']}"  # MLflow 2 runs gunicorn by name.
    with subprocess.Popen(words, start_new_session=True, env=variables, **quiet) as process:
        try:
            eventually(lambda: answers(f"http://127.0.0.1:{port}/"), 180)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def mlflow_server(port, database):
    return server(
        port, "mlflow", "server", "--workers", "1", "--backend-store-uri", f"sqlite:///{database}"
    )


class Relay:
    """Stands before a server on 127.0.0.1, and can hold up or cut off each request."""

    def __init__(self, address):
        self._port = int(address.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.delay, self.cuts = 0.0, False
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if data.startswith((b"GET /", b"POST /", b"PUT /")):
                    time.sleep(self.delay)
                    if self.cuts:
                        break
                target.sendall(data)
        with suppress(OSError), target:
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
