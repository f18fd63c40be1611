"""The real W&B client, offline."""

import random
import socket
from contextlib import suppress

import click
import pytest
import torch
import wandb

import pulsegrad as pug
from pulsegrad import testing
from pulsegrad.sinks import WandbSink
from tests.helpers import cli, mlp, python, recorded, train
from tests.sinks.reading import wandb_runs


@pytest.fixture(autouse=True)
def fresh_client():
    yield
    pug.session.shutdown()
    wandb.finish()
    wandb.teardown()


@pytest.mark.parametrize("explicit", [True, False])
@pytest.mark.parametrize("we_come_first", [True, False])
def test_their_steps_stay_and_a_last_finding_arrives_before_finish(explicit, we_come_first):
    session = pug.init(sinks=["wandb"]) if we_come_first else None
    wandb.init(id="theirs")
    session = session or pug.init(sinks=["wandb"])

    def log(step):
        if step % 10 == 0:
            session.flush()
        wandb.log({"their_loss": step}, **({"step": 2 * step} if explicit else {}))

    train(45, nan_at=45, each=log)
    wandb.finish()
    (run,) = wandb_runs().values()
    theirs = [(row["_step"], row["their_loss"]) for row in run.rows if "their_loss" in row]
    assert theirs == [(2 * step if explicit else step - 1, step) for step in range(1, 46)]
    charted = [row for row in run.rows if "pulsegrad/step" in row and "their_loss" in row]
    assert len(charted) >= 4
    assert all(row["pulsegrad/step"] <= row["their_loss"] + 1 for row in charted)
    assert (run.axes["pulsegrad/grad_norm"], run.axes["pulsegrad_grad_norm/0"]) == (
        "pulsegrad/step",
        "pulsegrad/sample_step",
    )
    assert any("pulsegrad_histograms/weights" in key for row in run.rows for key in row)
    assert (run.summary["pulsegrad_health"], run.summary["pulsegrad_worst_kind"]) == (
        "critical",
        "non_finite",
    )
    assert "step 45" in run.summary["pulsegrad_worst_finding"]
    assert [alert.level for alert in run.alerts] == ["ERROR"]
    assert (
        "non_finite"
        in max(run.files.glob("media/table/*"), key=lambda p: p.stat().st_mtime).read_text()
    )
    assert "CRITICAL: NaN or infinity" in next(run.files.glob("media/html/*")).read_text()


@pytest.mark.parametrize(
    ("error", "exit_code", "health", "ending"),
    [
        (ValueError("boom"), 1, "critical", "Crashed after step 5: ValueError: boom"),
        (None, 3, "critical", "Crashed after step 5: exit code 3"),
        (KeyboardInterrupt(), 1, "healthy", "Interrupted after step 5: KeyboardInterrupt"),
        (StopIteration(), None, "unknown", "Ended after step 5: W&B's run was finished during"),
        (SystemExit(0), 1, "healthy", None),
        (click.exceptions.Exit(0), 1, "healthy", None),
        (GeneratorExit(), None, "healthy", None),
        (StopIteration(), 0, "healthy", None),
        (None, None, "healthy", None),
    ],
)
def test_a_run_that_the_user_finishes_says_how_training_ended(error, exit_code, health, ending):
    pug.init(sinks=["wandb"])
    wandb.init()
    with suppress(BaseException):
        try:
            train(5)
            if error:
                raise error
        finally:
            wandb.finish(exit_code)
    (run,) = wandb_runs().values()
    assert run.summary["pulsegrad_health"] == health
    assert run.summary.get("pulsegrad_ending", "-").startswith(ending or "-")


def test_a_retry_inside_a_handler_is_not_blamed_for_the_first_attempt():
    pug.init(sinks=["wandb"])
    try:
        raise MemoryError
    except MemoryError:
        wandb.init()
        train(5)
        wandb.finish()
    (run,) = wandb_runs().values()
    assert run.summary["pulsegrad_health"] == "healthy"


def test_a_last_row_reaches_a_warning_and_has_nothing_of_theirs():
    session = pug.init(sinks=["wandb"], sample_every=1)
    wandb.init().define_metric("*", step_metric="epoch")

    def log(step):
        if step == 2:
            session.flush()
            wandb.log({"epoch": 1})

    train(10, nan_at=9, each=log)
    wandb.finish()
    (run,) = wandb_runs().values()
    assert [row["epoch"] for row in run.rows if "epoch" in row] == [1]
    assert run.rows[-1]["pulsegrad/step"] >= 9


def test_a_warning_that_comes_after_finish_says_how_to_send_it(capfd):
    def finish(step):
        if step == 3:
            wandb.finish()

    with pug.init(sinks=["wandb"]) as session:
        wandb.init()
        train(8, nan_at=7, each=finish)
    assert f"`pug sync {session.run.id} --to wandb`" in capfd.readouterr().err


def test_a_model_stays_in_its_run_when_another_opens_and_a_guess_is_said(capfd):
    pug.init(sinks=["wandb"])
    runs = [wandb.init(id="first", reinit="create_new")]

    def open_another(step):
        if step == 2:
            runs.append(wandb.init(id="second", reinit="create_new"))

    train(5, nan_at=4, each=open_another)
    assert "several W&B runs" not in capfd.readouterr().err
    train(3)
    assert "several W&B runs are open, and findings go to the newest, second" in (
        capfd.readouterr().err
    )
    for run in runs:
        run.finish()
    healths = {name: run.summary["pulsegrad_health"] for name, run in wandb_runs().items()}
    assert healths == {"first": "critical", "second": "healthy"}


def test_findings_do_not_wait_for_a_user_who_never_logs():
    session, run = pug.init(sinks="auto"), wandb.init()
    train(5, nan_at=4)
    session.flush()
    assert run.summary["pulsegrad_health"] == "critical"
    assert run.step == 0


def test_with_no_run_it_opens_its_own_and_then_gives_way(capfd):
    random.seed(0)
    session, model = pug.init(sinks=["wandb"]), mlp()
    optimizer = torch.optim.Adam(model.parameters())
    train(5, model, optimizer=optimizer)
    session.flush(60)
    assert wandb.run is None
    assert random.random() == random.Random(0).random()
    assert wandb.init(id="later").id == "later"
    train(5, model, nan_at=2, optimizer=optimizer)
    wandb.finish()
    session.close()
    runs = wandb_runs()
    assert runs.pop("later").summary["pulsegrad_health"] == "critical"
    (ours,) = runs.values()
    assert [row["pulsegrad/step"] for row in ours.rows] == [1, 2, 3, 4, 5]
    assert ours.summary["pulsegrad_verdict"].endswith("it went on in your own tracker run")
    assert "offline-run-" in capfd.readouterr().err


def test_a_run_of_our_own_goes_offline_if_the_server_never_answers(monkeypatch, capfd):
    monkeypatch.setattr("pulsegrad.sinks.wandb._ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("NETRC", "netrc")
        with pug.init(sinks=["wandb"]) as session:
            train(3, nan_at=3)
            assert session.flush(60)
        (run,) = wandb_runs().values()
    assert run.summary["pulsegrad_health"] == "critical"
    assert "kept offline" in capfd.readouterr().err


@pytest.mark.slow
def test_it_never_prompts_for_a_login(tmp_path):
    python(
        "pug.init(sinks=['wandb']); train(3)",
        WANDB_MODE="online",
        WANDB_BASE_URL="http://127.0.0.1:9",
        HOME=str(tmp_path),
    )
    assert len(wandb_runs()) == 1


@pytest.mark.parametrize("variable", [("WANDB_SWEEP_ID", "abc"), ("WANDB_MODE", "disabled")])
def test_no_run_is_opened_in_a_sweep_or_when_disabled(variable, monkeypatch):
    monkeypatch.setenv(*variable)
    if "disabled" in variable:
        wandb.init()
    assert recorded(3, sinks=["wandb"]).run.notes == ()
    assert wandb_runs() == {}


def test_each_of_several_runs_gets_its_own_findings_and_two_models_their_own_keys():
    pug.init(sinks=["wandb"])
    for name, nan_at in (("first", 2), ("second", None)):
        with wandb.init(id=name, reinit="create_new"):  # Which leaves wandb.run empty.
            train(4, nan_at=nan_at)
    with wandb.init(id="gan"):
        models = {name: mlp() for name in "gd"}
        for name, model in models.items():
            pug.watch(model, name=name)
        for name, model in models.items():
            train(4, model, nan_at=2 if name == "g" else None)
    runs = wandb_runs()
    assert [runs[name].summary["pulsegrad_health"] for name in ("first", "second", "gan")] == [
        "critical",
        "healthy",
        "critical",
    ]
    assert runs["gan"].summary["pulsegrad_d_health"] == "healthy"
    assert runs["gan"].summary["pulsegrad_worst_kind"] == "non_finite"
    assert {"pulsegrad_g/grad_norm", "pulsegrad_d/grad_norm"} <= runs["gan"].axes.keys()


@pytest.mark.slow
def test_a_companion_has_every_step_and_a_script_need_not_call_finish():
    python(
        "import wandb; pug.init(sinks={'wandb': {'companion': True}}); wandb.init(id='theirs'); "
        "train(150, nan_at=150)"
    )
    runs = wandb_runs()
    theirs = runs.pop("theirs")
    assert (theirs.rows, theirs.summary["pulsegrad_health"]) == ([], "critical")
    assert [row["pulsegrad/step"] for row in runs.popitem()[1].rows] == list(range(1, 151))


@pytest.mark.slow
def test_with_sync_tensorboard_statistics_arrive_and_their_steps_stay():
    python("""
        import wandb
        from torch.utils.tensorboard import SummaryWriter
        wandb.init(id="theirs", sync_tensorboard=True)
        writer = SummaryWriter("tb")
        pug.init(sinks=["wandb", "tensorboard"])
        train(20, nan_at=20, each=lambda step: writer.add_scalar("their_loss", step, step))
        writer.close()
        wandb.finish()
    """)
    run = wandb_runs()["theirs"]
    assert run.summary["pulsegrad_health"] == "critical"
    assert any("pulsegrad/grad_norm" in row for row in run.rows)
    assert [row["_step"] for row in run.rows if "their_loss" in row] == list(range(20))


def test_sync_twice_duplicates_nothing(monkeypatch):
    recorded(20, nan_at=15)
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        assert "W&B is disabled" in cli("sync", "--to", "wandb", code=1).output
        wandb.teardown()
    for _ in range(2):
        cli("sync", "--to", "wandb")
    (run,) = wandb_runs().values()
    assert [row["pulsegrad/step"] for row in run.rows] == list(range(1, 21))
    assert run.summary["pulsegrad_worst_kind"] == "non_finite"


def test_the_contract_holds():
    with wandb.init():
        testing.check_sink(WandbSink())
