"""TensorBoard's real writers and reader, and what the three tracker sinks share."""

import os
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
from pulsegrad.sinks.tracker.charts import Names
from tests.helpers import cli, mlp, recorded, train
from tests.sinks.reading import tensorboard_events, tensorboard_text


def steps(folder, tag="pulsegrad/grad_norm"):
    return [event.step for event in tensorboard_events(folder).Scalars(tag)]


class Early(pug.Detector):
    def observe(self, window):
        if 1 in window.steps:
            yield pug.Finding("early", "warning", 1, "It began badly.")


def test_it_writes_beside_their_writer_and_leaves_their_file_alone():
    with pug.init(sinks="auto"), SummaryWriter("tb/train") as writer, SummaryWriter("tb/val"):
        train(20, nan_at=20, each=lambda step: writer.add_scalar("their_loss", step, step))
    assert tensorboard_events("tb/train").Tags()["scalars"] == ["their_loss"]
    tags = tensorboard_events("tb/train/pulsegrad").Tags()
    assert steps("tb/train/pulsegrad") == list(range(1, 21))
    assert "pulsegrad_update_ratio/2" in tags["scalars"]
    assert "pulsegrad_histograms/gradients" in tags["histograms"]
    assert "custom_scalars__config__" in tags["tensors"]
    assert "| **critical** `non_finite` since step 20 (open) |" in tensorboard_text(
        "tb/train/pulsegrad"
    )


def test_the_top_card_has_the_verdict_and_what_to_try():
    (worst, *_) = recorded(5, nan_at=4, sinks=[TensorBoardSink("tb")]).findings
    card = tensorboard_events("tb/pulsegrad").Tensors("_health/pulsegrad")[-1]
    text = card.tensor_proto.string_val[0].decode()
    assert text.startswith("### PulseGrad: CRITICAL")
    assert "since step 4" in text and f"**Try:** {worst.advice}" in text


def test_with_no_writer_it_says_where_and_gives_way_to_a_later_one(capfd):
    writers = []
    with pug.init(sinks=["tensorboard"]):
        train(6, each=lambda step: step == 3 and writers.append(SummaryWriter("later")))
    writers[0].close()
    (own,) = Path("runs").iterdir()
    assert own.name in capfd.readouterr().err
    assert (steps(own / "pulsegrad"), steps("later/pulsegrad")) == ([1, 2, 3], [*range(1, 7)])


@pytest.mark.parametrize("ahead", [False, True])
def test_a_guess_between_writers_that_were_opened_ahead_is_said(ahead, capfd):
    folders, writers = ["fold0", "fold1"], []
    with pug.init(sinks=["tensorboard"]):
        for fold in range(2):
            while folders and (ahead or len(writers) <= fold):
                writers.append(SummaryWriter(folders.pop(0)))
            train(3)
    for writer in writers:
        writer.close()
    assert capfd.readouterr().err.count("several TensorBoard writers are open") == ahead


def test_a_tracker_that_goes_live_late_hears_of_earlier_findings(monkeypatch):
    monkeypatch.setattr(TensorBoardSink, "in_use", classmethod(lambda cls: os.path.exists("tb")))
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    with pug.init(sinks="auto", detectors=[Early]) as session:
        train(3, model, optimizer=optimizer)
        session.flush()
        with SummaryWriter("tb"):
            train(3, model, optimizer=optimizer, each=lambda step: session.flush())
    assert "WARNING: early" in tensorboard_text("tb/pulsegrad")
    assert steps("tb/pulsegrad") == [1, 2, 3, 4, 5, 6]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + 0.01 * super().forward(x)


@pytest.mark.slow
def test_two_thousand_modules_make_few_series_yet_named_ones_have_their_own():
    blocks = [Residual(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)) for _ in range(500)]
    model = nn.Sequential(*blocks, mlp())
    for parameter in model[321][2].parameters():
        parameter.register_hook(torch.zeros_like)
    with pug.init(sinks=[TensorBoardSink("tb", modules=["7.*"])], detectors=["dead_module"]):
        train(34, model)
    tags = tensorboard_events("tb/pulsegrad").Tags()["scalars"]
    assert len(tags) < 300
    assert {
        "pulsegrad_grad_norm/321.2",
        "pulsegrad_grad_norm/7.0",
        "pulsegrad_grad_norm/0-to-20",
    } <= set(tags)
    assert steps("tb/pulsegrad", "pulsegrad_grad_norm/321.2")[0] < 10  # From before the finding.


def test_sync_twice_duplicates_nothing():
    recorded(20, sinks=[TensorBoardSink("tb")])
    for _ in range(2):
        cli("sync", "--to", "tensorboard")
    assert steps("tb/pulsegrad") == list(range(1, 21))


def test_sync_spares_the_file_of_a_live_run_and_the_points_of_another():
    with pug.init(sinks=[TensorBoardSink("tb")]) as session:
        train(
            6,
            each=lambda step: step == 3 and session.flush() and cli("sync", "--to", "tensorboard"),
        )
    other = recorded(2, name="other").run
    for _ in range(2):
        cli("sync", "--to", "tensorboard", "--set", "log_dir=tb")
    assert steps("tb/pulsegrad") == [1, 2, 3, 4, 5, 6]
    assert steps(f"tb/pulsegrad/other-{other.id}") == [1, 2]


def test_their_own_numbers_keep_readable_names():
    with pug.init(sinks=[TensorBoardSink("tb")]):
        train(4, each=lambda step: step % 2 or pug.log({"val/accuracy": 0.5}))
    assert steps("tb/pulsegrad", "pulsegrad/val.accuracy") == [2, 4]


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
