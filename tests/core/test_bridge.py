"""What the user logs to a trainer or a tracker is read, with no pug.log."""

import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import pulsegrad as pug
from benchmarks.standin import waits
from pulsegrad._util.git import commit_of
from pulsegrad._util.metric_names import main_validation_losses
from tests.capture.frameworks import tiny_gpt, trainer_arguments
from tests.helpers import batch, mlp, train, warnings_of


def rising(step):
    return 1 + step / 20


def outcome(stored, kind):
    return next(check.status for check in stored.checks if check.kind == kind)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("loss eval_loss eval_runtime", "eval_loss"),
        ("Loss/train Loss/valid", "Loss/valid"),
        ("val_loss_step val_loss_epoch best_val_loss", "val_loss_epoch"),
        ("val/kl_loss val/loss test_loss", "val/loss"),
        ("eval_wiki_loss eval_code_loss", "eval_wiki_loss eval_code_loss"),
        ("valLoss/dataloader_idx_0", "valLoss/dataloader_idx_0"),
        ("losses/dev", "losses/dev"),
        ("test_loss", "test_loss"),
        ("value_loss interval_loss val_acc", ""),
    ],
)
def test_validation_losses_by_their_names(names, chosen):
    assert main_validation_losses(names.split()) == chosen.split()


def test_a_validation_loss_of_another_name():
    with pug.init(detectors={"overfitting": {"metric": "nll"}}):
        train(60, each=lambda step: step % 10 or pug.log({"nll": rising(step)}))
    assert warnings_of(pug.load()) == ["overfitting"]
    with pug.init():
        train(60, each=lambda step: step % 10 or pug.log({"Loss/valid": 1 / step}))
    assert outcome(pug.load(), "overfitting") == "passed"


@pytest.mark.parametrize(("losses", "found"), [((5.6, 6.5, 7.4), True), ((5.6, 7.4, 6.5), False)])
def test_three_epochs_are_enough_for_a_plain_rise(losses, found):
    values = dict(zip((20, 40, 60), losses, strict=True))
    with pug.init():
        train(60, each=lambda step: pug.log({"eval_loss": values.get(step)}))
    assert ("overfitting" in warnings_of(pug.load())) == found


def test_overfitting_goes_on_across_a_resume():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for losses in ({20: 0.5, 30: 0.9}, {10: 1.0, 20: 1.0, 30: 1.0}):
        with pug.init():
            log = lambda step, losses=losses: pug.log({"val_loss": losses.get(step)})  # noqa: E731
            train(30, model, optimizer=optimizer, each=log)
    assert [(f.kind, f.step) for f in pug.load().findings] == [("overfitting", 20)]


def test_settings_that_are_observed(device):
    model = mlp().to(device)
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.1}]
    optimizer = torch.optim.AdamW(groups, 3e-3, weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01)
    data = torch.utils.data.TensorDataset(*batch(24))
    with pug.init(config={"optimizer": {"eps": "mine"}}):
        for x, y in torch.utils.data.DataLoader(data, batch_size=6):
            with torch.autocast(device.type, torch.bfloat16):
                loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    expected = {
        "optimizer.type": "AdamW",
        "optimizer.lr": 3e-3,
        "optimizer.weight_decay": 0.2,
        "optimizer.betas": [0.9, 0.999],
        "optimizer.eps": "mine",
        "optimizer.group_1.lr": 0.1,
        "batch_size": 6,
        "precision": "bfloat16 autocast",
    }
    assert {key: pug.load().run.config.get(key) for key in expected} == expected


def test_the_commit():
    def git(*words):
        who = ("-c", "user.name=x", "-c", "user.email=x")
        return subprocess.check_output(["git", *who, *words], text=True).strip()

    git("init", "-q")
    assert commit_of(Path.cwd()) is None
    git("commit", "-q", "--allow-empty", "-m", "x")
    with pug.init():
        train(1)
    config = pug.load().run.config
    assert (config["git.commit"], config["precision"]) == (git("rev-parse", "HEAD"), "float32")
    assert config["batch_size"] == 16
    git("worktree", "add", "-q", "other")
    git("-C", "other", "commit", "-q", "--allow-empty", "-m", "y")
    git("pack-refs", "--all")
    assert commit_of(Path("other").absolute()) == git("-C", "other", "rev-parse", "HEAD")


def test_tensorboard_with_a_writer_for_validation():
    from torch.utils.tensorboard import SummaryWriter

    original = SummaryWriter.add_scalar
    with SummaryWriter("tb/train") as writer, SummaryWriter("tb/val") as held_out:

        def log(step):
            writer.add_scalar("loss", 0.0, step)
            if step % 10 == 0:
                held_out.add_scalar("loss", torch.tensor(rising(step)), step // 10)
                writer.add_scalars("accuracy", {"top1": 0.5}, step)

        with pug.init(sinks=["tensorboard"]):
            train(60, each=log)
        stored = pug.load()
        with pug.init():
            train(10, each=log)
    assert stored.series("val/loss").steps.tolist() == [10, 20, 30, 40, 50, 60]
    assert warnings_of(stored) == ["overfitting"] and stored.series("loss").values.all()
    assert stored.run.heard == ("val/loss", "accuracy/top1")
    assert pug.load().run.heard == () and SummaryWriter.add_scalar is original


@pytest.mark.slow
def test_wandb():
    import wandb

    from tests.sinks.reading import wandb_runs

    def log(step):
        wandb.log({"val": {"loss": rising(step)}, "note": "text", "own": 1.0, "all": [1, 2]})

    try:
        wandb.init(config={"depth": 3, "hf_token": "abc"})
        with pug.init(sinks=["wandb"]):
            train(40, each=lambda step: (pug.log({"own": 2.0}), log(step)))
            wandb.config["late"] = True
    finally:
        wandb.finish()
        wandb.teardown()
    stored = pug.load()
    assert (stored.run.heard, warnings_of(stored)) == (("val/loss",), ["overfitting"])
    assert set(stored.series("own").values) == {2.0}
    assert [stored.run.config[key] for key in ("depth", "hf_token", "late")] == [3, "...", True]
    (run,) = wandb_runs().values()
    assert run.summary["pulsegrad_worst_kind"] == "overfitting"
    assert not any("pulsegrad/val.loss" in row for row in run.rows)


@pytest.mark.slow
def test_mlflow_by_hand_and_under_the_trainer(monkeypatch, mlflow_uri):
    import mlflow
    from transformers import Trainer

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    with mlflow.start_run():
        mlflow.log_param("depth", 3)
        with pug.init(sinks=["mlflow"]) as session:
            train(4, each=lambda step: mlflow.log_metrics({"val_loss": 0.5}, step=0))
            mlflow.log_metric("score", 0.9)
            mlflow.log_params({"late": 0.25})
            session.flush(60)
    stored = pug.load()
    assert stored.series("val_loss").steps.tolist() == [1, 2, 3, 4]
    assert stored.series("score").values.tolist() == [0.9]
    assert (stored.run.config["depth"], stored.run.config["late"]) == (3, 0.25)

    torch.manual_seed(0)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (16, 8))]
    arguments = trainer_arguments(
        report_to=["mlflow"], run_name="tuned", max_steps=60, learning_rate=1e-2, logging_steps=20,
        eval_strategy="steps", eval_steps=10, eval_on_start=True, bf16=True,
    )  # fmt: skip
    with pug.init(sinks="auto") as session:
        trainer = Trainer(tiny_gpt(), arguments, train_dataset=rows[:8], eval_dataset=rows[8:])
        trainer.train()
        session.flush(60)
    stored, history = pug.load("tuned"), trainer.state.log_history
    series = stored.series("eval_loss")
    theirs = {row["step"]: row["eval_loss"] for row in history if "eval_loss" in row}
    assert dict(zip(series.steps, series.values, strict=True)) == theirs and 0 in theirs
    assert stored.run.config["learning_rate"] == stored.run.config["optimizer.lr"] == 1e-2
    assert stored.run.config["precision"] == "bfloat16 autocast"
    data = mlflow.get_run(mlflow.last_active_run().info.run_id).data
    assert "overfitting" in warnings_of(stored) and data.tags["pulsegrad.health"] == "warning"
    assert "pulsegrad/eval_loss" not in data.metrics


@pytest.mark.slow
@pytest.mark.parametrize("has_logger", [True, False])
def test_lightning(has_logger):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, width=5):
            super().__init__()
            self.save_hyperparameters()
            self.net = mlp()

        def training_step(self, data):
            return nn.functional.cross_entropy(self.net(data[0]), data[1])

        def validation_step(self, data):
            self.log("val_loss", rising(self.global_step), batch_size=16)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    loader = torch.utils.data.DataLoader([batch() for _ in range(10)], batch_size=None)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=5, enable_progress_bar=False, enable_checkpointing=False,
        logger=has_logger and lightning.pytorch.loggers.CSVLogger("logs", name="named"),
    )  # fmt: skip
    with pug.init():
        trainer.fit(Module(), loader, loader)
    stored = pug.load()
    assert stored.series("val_loss").steps.tolist() == [10, 20, 30, 40, 50]
    assert "overfitting" in warnings_of(stored) and (stored.run.name == "named") == has_logger
    assert (stored.run.config["width"], stored.run.config["trainer.max_epochs"]) == (5, 5)


def test_a_plugins_trainer_logs_tensors_without_a_wait(standin, install):
    install(
        "tiny_loop",
        """
import pulsegrad as pug

class Loop:
    def fit(self, step):
        for _ in range(3):
            score = step()
            self.emit({"score": score})

    def emit(self, metrics):
        pass

class TinyLoop(pug.Integration):
    packages = ("tiny_loop",)

    def is_trainer(self, candidate):
        return isinstance(candidate, Loop)

    def log_method(self, trainer):
        return trainer, "emit"

@pug.hookimpl
def pulsegrad_integrations():
    return [TinyLoop]
""",
    )
    model, x = mlp().to(standin), torch.ones(4, 8, device=standin)
    optimizer, marks = torch.optim.SGD(model.parameters(), 0.01), []

    def step():
        marks.append(waits())
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        marks.append(waits())
        return x.sum()

    with pug.init():
        import tiny_loop

        tiny_loop.Loop().fit(step)
    assert pug.load().series("score").values.tolist() == [32.0] * 3
    assert marks[1:-1:2] == marks[2::2]
