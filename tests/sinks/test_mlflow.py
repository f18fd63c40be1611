"""The real MLflow client, on SQLite and against a real server."""

import json
import random
import socket
from contextlib import ExitStack

import mlflow
import pytest

import pulsegrad as pug
from pulsegrad import testing
from pulsegrad.sinks import MlflowSink, tracker
from tests.helpers import cli, eventually, free_port, python, recorded, train
from tests.sinks.reading import mlflow_server


@pytest.fixture(autouse=True)
def client(tmp_path):
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    mlflow.set_experiment("theirs")
    yield mlflow.MlflowClient()
    pug.session.shutdown()
    while mlflow.active_run():
        mlflow.end_run()
    mlflow.set_tracking_uri(None)


def steps(client, run_id, key="pulsegrad/grad_norm"):
    return sorted(point.step for point in client.get_metric_history(run_id, key))


def test_it_joins_their_run_and_keeps_their_description(client):
    with pug.init(sinks=["mlflow"]), mlflow.start_run(description="My *own* words") as active:
        train(30, nan_at=30, each=lambda step: mlflow.log_metric("their_loss", step, step))
    (run,) = client.search_runs([active.info.experiment_id], "tags.`pulsegrad.health` = 'critical'")
    run_id, description = run.info.run_id, run.data.tags["mlflow.note.content"]
    assert run.info.status == "FINISHED"
    assert steps(client, run_id) == steps(client, run_id, "their_loss") == list(range(1, 31))
    assert "pulsegrad_grad_norm/0" in run.data.metrics
    assert description.startswith("My *own* words")
    assert (
        description.count("pulsegrad:begin") == description.count("non_finite since step 30") == 1
    )
    read = {
        name: mlflow.artifacts.load_text(f"{run.info.artifact_uri}/pulsegrad/{name}")
        for name in ("findings.md", "findings.json", "report.html")
    }
    assert all("non_finite" in text for text in read.values())
    assert json.loads(run.data.tags["mlflow.loggedArtifacts"]) == [
        {"path": "pulsegrad/findings.json", "type": "table"}
    ]


def test_nested_runs_each_get_their_own(client):
    with pug.init(sinks="auto"), mlflow.start_run() as parent:
        children = []
        for nan_at in (3, None):
            with mlflow.start_run(nested=True) as child:
                children.append(child.info.run_id)
                train(5, nan_at=nan_at)
    health = [
        client.get_run(key).data.tags.get("pulsegrad.health")
        for key in (parent.info.run_id, *children)
    ]
    assert health == [None, "critical", "healthy"]


def test_a_resumed_run_goes_on_in_the_same_tracker_run(client):
    run_id = client.create_run(client.get_experiment_by_name("theirs").experiment_id).info.run_id
    for done in (0, 5):
        with mlflow.start_run(run_id):
            recorded(5, sinks=["mlflow"], step=done, detectors=False)
    assert steps(client, run_id) == list(range(1, 11))


def test_with_no_run_it_opens_its_own_in_their_experiment(client, capfd):
    recorded(3, sinks=["mlflow"], name="mine")
    (run,) = client.search_runs([client.get_experiment_by_name("theirs").experiment_id])
    assert (run.info.run_name, run.info.status, mlflow.active_run()) == ("mine", "FINISHED", None)
    assert run.info.run_id in capfd.readouterr().err


def test_sync_twice_duplicates_nothing(client):
    with mlflow.start_run() as active:
        recorded(20, nan_at=15, sinks=["mlflow"])
    for _ in range(2):
        assert active.info.run_id in cli("sync", "--to", "mlflow").output
    assert steps(client, active.info.run_id) == list(range(1, 21))


def test_the_contract_holds():
    with mlflow.start_run():
        testing.check_sink(MlflowSink())


def test_a_server_that_is_down_at_first_and_killed_later_is_caught_up(monkeypatch):
    monkeypatch.setattr(
        tracker, "_MOST_POINTS", 50
    )  # So that the backlog must come from the store.
    random.seed(0)
    uri = f"http://127.0.0.1:{(port := free_port())}"
    session, servers = pug.init(sinks={"mlflow": {"tracking_uri": uri, "every": 1}}), ExitStack()

    def outages(step):
        if step % 20 == 0:
            session.flush(60)
        if step in (20, 80):
            assert (
                "does not answer"
                in eventually(lambda: session.flush() and session.run.notes)[0].text
            )
            servers.enter_context(mlflow_server(port))
        if step == 40:
            servers.close()

    with servers:
        train(100, nan_at=70, each=outages)
        session.flush(60)
        session.close()
        assert random.random() == random.Random(0).random()
        (run,) = (remote := mlflow.MlflowClient(uri)).search_runs(["0"])
        assert steps(remote, run.info.run_id, "pulsegrad/loss") == list(range(1, 101))
        assert run.data.tags["pulsegrad.health"] == "critical"
    assert pug.load().run.notes == ()


def test_a_server_that_never_answers_holds_up_neither_the_store_nor_the_exit():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        python("pug.init(sinks=['mlflow']); train(50, nan_at=40)", MLFLOW_TRACKING_URI=uri)
    run = pug.load()
    assert (run.run.status, run.run.steps, run.findings[0].kind) == ("completed", 50, "non_finite")
    assert "sink mlflow is behind" in cli("summary").output
