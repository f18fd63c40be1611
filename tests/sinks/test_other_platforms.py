"""The trackers' clients as they are on Windows and on Databricks. No request leaves the process."""

from types import SimpleNamespace

import mlflow
import pytest
from mlflow.utils import rest_utils

from pulsegrad._private import mlflow as private
from pulsegrad.records import Run
from pulsegrad.sinks import mlflow as mlflow_sink
from pulsegrad.sinks import wandb as wandb_sink
from pulsegrad.sinks.tracker.charts import Row
from pulsegrad.sinks.tracker.quota import Thinning


@pytest.mark.parametrize(("name", "found"), [("_netrc", True), (".netrc", True), ("other", False)])
def test_a_wandb_login_is_found_where_the_client_keeps_it(name, found, tmp_path, monkeypatch):
    for variable in ("NETRC", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / name).write_text("machine wandb.example login user password none\n")
    settings = SimpleNamespace(api_key=None, base_url="https://wandb.example")
    assert wandb_sink._logged_in(settings) == found


@pytest.mark.slow
def test_only_our_requests_to_databricks_are_tried_once():
    errors, tries = pytest.importorskip("databricks.sdk.errors"), []
    if mlflow.__version__.startswith("2."):
        pytest.skip("MLflow 2 has no retries of its own around the Databricks SDK")

    def refuse():
        tries.append(1)
        raise errors.TemporarilyUnavailable("busy")

    def request():
        with pytest.raises(errors.TemporarilyUnavailable):
            getattr(rest_utils, private._RETRY_DATABRICKS)(
                call_func=refuse,
                retry_codes=[503],
                retry_timeout_seconds=60,
                backoff_factor=0,
                backoff_jitter=0,
                max_retries=2,
            )

    assert private.allow_single_tries()
    with private.single_tries(5):
        request()
    assert len(tries) == 1
    request()
    assert len(tries) == 1 + 3


@pytest.mark.slow
@pytest.mark.parametrize("arrives", [True, False])
def test_databricks_gets_each_point_once_when_an_answer_is_lost(arrives, mlflow_uri):
    import mlflow

    client, kept = mlflow.MlflowClient(mlflow_uri), []
    log_batch, run_id = client.log_batch, client.create_run("0").info.run_id

    def append(run_id, metrics, **options):
        kept.extend(point.step for point in metrics)
        log_batch(run_id, metrics, **options)

    def lose_the_answer(*args, **options):
        if arrives:
            append(*args, **options)
        raise ConnectionError

    destination = mlflow_sink._Run(client, "databricks", run_id, "pulsegrad", own=False)
    run, rows = Run(id="id", name="name"), [Row(step, 1.0, {"loss": 1.0}) for step in (1, 2, 3)]
    client.log_batch = lose_the_answer
    with pytest.raises(ConnectionError):
        destination.points(run, rows, urgent=True)
    client.log_batch = append
    destination.points(run, [*rows, Row(4, 1.0, {"loss": 1.0})], urgent=True)
    assert kept == [1, 2, 3, 4]


def test_a_long_run_takes_a_small_part_of_a_quota():
    thinning = Thinning()
    kept = [thinning.keeps(key) for _ in range(150_000) for key in "ab"]
    assert all(kept[:20_000])
    assert any(kept[-100:])
    assert sum(kept) <= 80_000
