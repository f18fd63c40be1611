"""TensorBoard's real writers and reader, and what the three tracker sinks share."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import pulsegrad as pug
from pulsegrad import testing
from pulsegrad.sinks import ConsoleSink, SqliteSink, TensorBoardSink
from pulsegrad.sinks.charts import Names
from tests.capture.frameworks import lightning_fit
from tests.helpers import cli, mlp, recorded, train
from tests.sinks.reading import tensorboard_events, tensorboard_text


def steps(folder, tag="pulsegrad/grad_norm"):
    return [event.step for event in tensorboard_events(folder).Scalars(tag)]


def test_it_writes_beside_their_writer_and_leaves_their_file_alone():
    with pug.init(sinks="auto"), SummaryWriter("tb/train") as writer, SummaryWriter("tb/val"):
        train(20, nan_at=20, each=lambda step: writer.add_scalar("their_loss", step, step))
    assert tensorboard_events("tb/train").Tags()["scalars"] == ["their_loss"]
    tags = tensorboard_events("tb/train/pulsegrad").Tags()
    assert steps("tb/train/pulsegrad") == list(range(1, 21))
    assert "pulsegrad_update_ratio/2" in tags["scalars"]
    assert "pulsegrad_histograms/gradients" in tags["histograms"]
    assert "custom_scalars__config__" in tags["tensors"]
    assert "| **critical** | `non_finite` |" in tensorboard_text("tb/train/pulsegrad")


def test_with_no_writer_it_says_where_and_gives_way_to_a_later_one(capfd):
    writers = []
    with pug.init(sinks=["tensorboard"]):
        train(6, each=lambda step: step == 3 and writers.append(SummaryWriter("later")))
    writers[0].close()
    (own,) = Path("runs").iterdir()
    assert own.name in capfd.readouterr().err
    assert (steps(own / "pulsegrad"), steps("later/pulsegrad")) == ([1, 2, 3], [4, 5, 6])


def test_lightning_loggers_are_joined_on_their_own_axis():
    from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger

    loggers = [
        TensorBoardLogger("tb"),
        MLFlowLogger(tracking_uri=f"sqlite:///{Path.cwd()}/mlflow.db"),
    ]
    with pug.init(sinks=["tensorboard", "mlflow"]):
        lightning_fit(loggers)
    assert (
        steps(f"{loggers[0].log_dir}/pulsegrad")
        == steps(loggers[0].log_dir, "their_loss")
        == list(range(12))
    )
    history = loggers[1].experiment.get_metric_history(loggers[1].run_id, "pulsegrad/loss")
    assert sorted(point.step for point in history) == list(range(12))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + 0.01 * super().forward(x)


def test_two_thousand_modules_make_few_series_yet_named_ones_have_their_own():
    blocks = [Residual(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)) for _ in range(500)]
    model = nn.Sequential(*blocks, mlp())
    for parameter in model[321][2].parameters():
        parameter.register_hook(torch.zeros_like)
    with pug.init(
        sinks=[TensorBoardSink("tb", modules=["7.*"])], detectors=["dead_module"]
    ) as session:
        train(34, model, each=lambda step: step == 25 and session.flush())
    tags = tensorboard_events("tb/pulsegrad").Tags()["scalars"]
    assert len(tags) < 300
    assert {
        "pulsegrad_grad_norm/321.2",
        "pulsegrad_grad_norm/7.0",
        "pulsegrad_grad_norm/0-to-20",
    } <= set(tags)


def test_sync_twice_duplicates_nothing():
    recorded(20, sinks=[TensorBoardSink("tb")])
    for _ in range(2):
        cli("sync", "--to", "tensorboard")
    assert steps("tb/pulsegrad") == list(range(1, 21))


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.text("aA./_ [ü", min_size=1, max_size=4), max_size=30))
def test_safe_names_never_collide(names):
    safe = Names()
    made = {safe(name).lower() for name in names}
    assert len(made) == len(names)
    assert all(name.isascii() and not set(name) & set("/[ ") for name in made)


@pytest.mark.parametrize("make", [ConsoleSink, SqliteSink, TensorBoardSink, testing.MemorySink])
def test_the_contract_holds(make):
    testing.check_sink(make())
