"""A plugin's tracker, built on the public base classes, gets what the built-in ones do."""

import sys
import threading
import time
from dataclasses import replace

import pytest

import pulsegrad as pug
from pulsegrad import testing
from pulsegrad.pipeline import sink_worker
from pulsegrad.sinks.tracker import delivery
from pulsegrad.sinks.tracker.charts import Charts
from tests.helpers import cli, recorded, train

PLUGIN = """
import pulsegrad as pug
from pulsegrad.sinks import Destination, TrackerSink

points, health, down, their_run = {}, {}, False, None

class BoardRun(Destination):
    def __init__(self, name):
        self.where = name

    def points(self, run, rows, urgent):
        if down:
            raise ConnectionError("the board is down")
        points.setdefault(self.where, []).extend(
            row.step for row in rows if "pulsegrad/loss" in row.values
        )
        rows.clear()

    def status(self, run, verdict, overall):
        health[self.where] = verdict.health

class Board(TrackerSink):
    @classmethod
    def in_use(cls):
        return True

    def pulsegrad_bind(self):
        return their_run

    def open(self, run, binding, prefix):
        return BoardRun(binding or "own")

    def reopen(self, run):
        points.pop("synced", None)
        return BoardRun("synced"), "pulsegrad"

@pug.hookimpl
def pulsegrad_sinks():
    return [Board]
"""


@pytest.fixture
def board(install):
    install("board", PLUGIN)
    yield __import__("board")
    del sys.modules["board"]


def test_it_is_retried_and_caught_up_from_the_store(board, monkeypatch):
    monkeypatch.setattr(delivery, "_MOST_POINTS", 5)

    def outage(step):
        if step % 10 == 0:
            assert session.flush(60) != board.down
            board.down = step in (10, 20)
        if step == 30:
            assert "the board is down" in session.run.notes[0].text
            assert board.points["own"] == list(range(1, 11))

    with pug.init(sinks=["board"]) as session:
        train(40, nan_at=25, each=outage)
    assert (board.points, board.health) == ({"own": list(range(1, 41))}, {"own": "critical"})
    assert pug.load().run.notes == ()


def test_sync_sends_what_it_missed_with_typed_settings(board):
    board.down = True
    assert "--to board" in recorded(20, nan_at=15, sinks=["board"]).run.notes[0].text
    assert "the board is down" in cli("sync", "--to", "board", code=1).output
    board.down = False
    assert "synced" in cli("sync", "--to", "board", "--set", "every=1").output
    assert (board.points, board.health["synced"]) == ({"synced": list(range(1, 21))}, "critical")
    refusal = cli("sync", "--to", "console", code=2).output
    assert "'board'" in refusal and "'wandb'" in refusal


def test_auto_joins_the_users_run_and_opens_none(board):
    auto = {"auto": {}, "wandb": False, "mlflow": False, "tensorboard": False}
    recorded(3, sinks=auto)
    assert board.points == {}
    board.their_run = "theirs"
    recorded(3, sinks=auto)
    assert board.points == {"theirs": [1, 2, 3]}


def test_the_contract_holds(board):
    testing.check_sink(board.Board())


@pytest.mark.parametrize("durable", [True, False])
def test_only_a_durable_sink_keeps_every_step_while_it_is_behind(durable, monkeypatch):
    class Stuck(testing.MemorySink):
        def pulsegrad_run_started(self, run):
            go.wait(60)
            super().pulsegrad_run_started(run)

    monkeypatch.setattr(sink_worker, "MOST_CELLS", 1000)
    Stuck.durable = durable
    go, sink, run = threading.Event(), Stuck(), pug.Run(id="a", name="a")
    worker = sink_worker.SinkWorker("stuck", sink, lambda *_: None)
    worker.send("pulsegrad_run_started", run, None)
    for first in range(1, 2000, 100):
        worker.send_stats(run, testing.make_window(first=first, loss=[1.0] * 100), None)
    go.set()
    worker.close(time.monotonic() + 30)
    assert (len(sink.window()) == 2000) == durable


def test_an_ending_that_is_known_before_the_last_steps_is_shown_again_after_them():
    shown, run = [], recorded(5).run

    class Closing(delivery.Destination):
        def as_seen(self, run):
            return replace(run, status=pug.Status.ENDED)

        def points(self, run, rows, urgent):
            rows.clear()

        def status(self, run, verdict, overall):
            shown.append(run.last_step)

    sender = delivery.Delivery(run, None, Charts("p", (), None), lambda _: Closing(), lambda v: v)
    for step in (1, 5, 5):
        sender.serve(replace(run, last_step=step), urgent=True, last=False)
    assert shown == [1, 5]
