"""Real faults. Training goes on, other sinks lose nothing, and the one at fault catches up."""

import os
import random
import socket
import sqlite3
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import mlflow
import pytest

import pulsegrad as pug
from pulsegrad.pipeline import sink_worker
from pulsegrad.sinks import TensorBoardSink
from pulsegrad.sinks.tracker import delivery
from tests.helpers import cli, eventually, execute, free_port, python, script, train
from tests.sinks.reading import Relay, mlflow_server, tensorboard_events, tensorboard_text


def in_mlflow(uri):
    """The health of the only run, and the steps of its loss."""
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs(["0"])
    history = client.get_metric_history(run.info.run_id, "pulsegrad/loss")
    return run.data.tags.get("pulsegrad.health"), sorted(point.step for point in history)


def assert_whole_in_tensorboard(steps, folder="tb"):
    points = tensorboard_events(f"{folder}/pulsegrad").Scalars("pulsegrad/loss")
    assert [point.step for point in points] == list(range(1, steps + 1))
    assert "CRITICAL: non_finite" in tensorboard_text(f"{folder}/pulsegrad")


@pytest.mark.slow
def test_a_server_that_is_down_at_first_and_killed_later_is_caught_up(
    monkeypatch, capfd, mlflow_database
):
    monkeypatch.setattr(
        delivery, "_MOST_POINTS", 50
    )  # So that the backlog must come from the store.
    random.seed(0)
    uri = f"http://127.0.0.1:{(port := free_port())}"
    session, servers = pug.init(sinks={"mlflow": {"tracking_uri": uri, "every": 1}}), ExitStack()

    def outages(step):
        if step % 20 == 0:
            assert session.flush(60) == (step in (40, 100))
        if step in (20, 80):
            assert "does not answer" in session.run.notes[0].text
            servers.enter_context(mlflow_server(port, mlflow_database))
        if step == 40:
            servers.close()

    with servers:
        train(100, nan_at=70, each=outages)
        session.close()
        assert random.random() == random.Random(0).random()
        assert in_mlflow(uri) == ("critical", list(range(1, 101)))
    printed = capfd.readouterr()
    assert (pug.load().run.notes, printed.out) == ((), "")
    assert "sink mlflow has caught up" in printed.err


@pytest.mark.slow
def test_a_slow_server_gets_findings_before_the_backlog_and_sync_sends_the_rest(
    monkeypatch, mlflow_database
):
    with mlflow_server(free_port(), mlflow_database) as uri, closing(Relay(uri)) as relay:
        secret = relay.address.replace("//", "//me:hunter2@")
        session = pug.init(sinks={"mlflow": {"tracking_uri": secret, "every": 1}})

        def slow_down(step):
            if step == 5:
                assert session.flush(60)
                relay.delay = 0.2
                patch.setattr(
                    "pulsegrad.sinks.mlflow._LARGEST_BATCH", 1
                )  # A request for each step.
            if step == 150:
                assert not session.flush(1)

        with monkeypatch.context() as patch:
            train(200, nan_at=200, each=slow_down)
            eventually(lambda: in_mlflow(uri)[0] == "critical")
        state, relay.cuts = random.getstate(), True  # In the middle of a request.
        session.close()
        assert random.getstate() == state
        assert 5 <= len(in_mlflow(uri)[1]) < 150
        assert "pug sync" in pug.load().run.notes[0].text
        files = [path for path in session.run.dir.rglob("*") if path.is_file()]
        assert files and not any(b"hunter2" in path.read_bytes() for path in files)
        relay.delay, relay.cuts = 0, False
        for _ in range(2):
            cli("sync", "--to", "mlflow", "--set", f"tracking_uri={secret}", "--set", "every=1")
        assert in_mlflow(uri) == ("critical", list(range(1, 201)))


@pytest.mark.slow
def test_a_server_that_never_answers_holds_up_neither_the_others_nor_the_exit():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = python(
            "import pulsegrad.sinks.mlflow as sink; sink._REQUEST_SECONDS = 1000\n"
            "pug.init(sinks={'mlflow': {}, 'tensorboard': {'log_dir': 'tb'}}); train(50, nan_at=40)",
            MLFLOW_TRACKING_URI=f"http://127.0.0.1:{silent.getsockname()[1]}",
        )
    run = pug.load()
    assert (run.run.status, run.run.steps, run.findings[0].kind) == ("completed", 50, "non_finite")
    assert done.stderr.count("sink mlflow is behind") == 1
    assert "sink mlflow is behind" in cli("summary").output
    assert_whole_in_tensorboard(50)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="drops a capability of root's")
def test_a_read_only_disk_and_one_that_fills_up_in_the_middle_of_a_record():
    Path("read-only").mkdir(0o555)
    code = """
        import resource
        from pulsegrad.sinks import TensorBoardSink
        with pug.init(dir="read-only", sinks=[TensorBoardSink("beside")]):
            train(20, nan_at=20)
        with pug.init(sinks=[TensorBoardSink("read-only")], name="later"):
            train(20, nan_at=20)
        session = pug.init(sinks=[TensorBoardSink("tb", every=1)])
        def fill(step):
            if step % 10 == 0:
                assert session.flush() == (step in (10, 40))
                size = next(Path("tb/pulsegrad").iterdir()).stat().st_size
                resource.setrlimit(resource.RLIMIT_FSIZE, (size + 7 if step < 30 else -1, -1))
        train(40, nan_at=25, each=fill)
    """
    plain = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    done = execute(*(plain if os.geteuid() == 0 else []), sys.executable, script(code))
    assert "cannot write to" in done.stderr and not any(Path("read-only").iterdir())
    assert_whole_in_tensorboard(20, "beside")
    assert "PermissionError" in pug.load("later").run.notes[0].text
    cli("sync", "later", "--to", "tensorboard", "--set", "log_dir=elsewhere")
    assert_whole_in_tensorboard(20, "elsewhere")
    assert_whole_in_tensorboard(40)
    assert (len(pug.load().series("loss")), pug.load().run.notes) == (40, ())


@pytest.mark.slow
def test_a_locked_store_holds_up_no_tracker():
    with pug.init(sinks=[TensorBoardSink("tb")]) as session, ExitStack() as locks:

        def lock(step):
            if step == 5:
                session.flush()
                database = sqlite3.connect(session.run.dir / "run.sqlite", isolation_level=None)
                locks.enter_context(closing(database)).execute("BEGIN EXCLUSIVE")

        train(30, nan_at=20, each=lock)
        session.flush(60)
        assert_whole_in_tensorboard(30)
        assert pug.load().run.steps == 5
    assert len(pug.load().series("loss")) == 30


def test_a_tracker_that_is_behind_does_not_wait_for_ever_on_a_store_that_is_gone(monkeypatch):
    monkeypatch.setattr(delivery, "_MOST_POINTS", 1)
    monkeypatch.setattr(delivery, "_STORE_SECONDS", -1)
    Path("tb").touch()
    with pug.init(dir="/proc/nowhere", sinks=[TensorBoardSink("tb")]) as session:

        def mend(step):
            session.flush()
            if step == 3:
                Path("tb").unlink()

        train(6, each=mend)
    points = tensorboard_events("tb/pulsegrad").Scalars("pulsegrad/loss")
    assert [point.step for point in points] == [1, 5, 6]
    assert "which the store did not have" in session.run.notes[-1].text


@pytest.mark.slow
def test_sinks_that_raise_hang_or_spin_are_named_and_hold_up_no_tracker(monkeypatch):
    class Raises(pug.Sink):
        def pulsegrad_finding(self):
            raise SystemExit

    class Hangs(pug.Sink):
        def pulsegrad_run_finished(self):
            release.wait(60)

    class Spins(pug.Sink):
        def pulsegrad_run_started(self):
            try:
                while not release.is_set():
                    pass
            finally:
                stopped.set()

    monkeypatch.setattr(sink_worker, "_SLOW_SECONDS", 1.0)
    monkeypatch.setattr(sink_worker, "_SPIN_SECONDS", 0.5)
    release, stopped = threading.Event(), threading.Event()
    try:
        with pug.init(
            sinks=[Raises(), Hangs(), Spins(), TensorBoardSink("tb")], strict=False
        ) as run:
            train(3, nan_at=3)
            eventually(lambda: run.flush(0.2) and stopped.is_set())
    finally:
        release.set()
    named = {note.text.split()[1] for note in pug.load().run.notes}
    assert named == {"raises", "hangs", "spins"}
    assert_whole_in_tensorboard(3)
