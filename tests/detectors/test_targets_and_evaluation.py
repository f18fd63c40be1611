"""Targets that never vary or never end, an evaluation unlike training, and a load that never was."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pulsegrad as pug
from benchmarks.reports import trial as reports
from benchmarks.reports.case import CASES
from benchmarks.standin import waits
from pulsegrad.capture.tensors import deferred
from tests.helpers import batch, mlp, train, warnings_of

PLAIN = {
    # The case, with words from its finding.
    "every_name_falls_back_on_class_zero": "every target of the loss was 0.",
    "masks_are_divided_and_cast": "every target of the loss was 0.",
    "loss_mask_is_inverted": "All others are masked out.",
    "transcripts_lose_their_letters": "the CTC loss were empty",
    "only_training_images_are_normalised": "In training they run from -1 to 1",
    "single_images_keep_their_bytes": "has values from 0 to 255",
    "scaler_is_not_applied_to_the_test_set": "In evaluation the model's `input`",
    "sorted_rows_are_split_unshuffled": "of a class that is in no training batch so far (7, 8, 9)",
    "the_final_test_lacks_eval": "in training mode",
    "relu_follows_the_last_layer": "is given the output of a ReLU",
    "channels_are_moved_by_a_view": "(32, 8, 12) is reshaped to (32, 12, 8)",
}
REAL = {
    "summaries_have_no_end_token": "is in none of the targets",
    "answers_have_no_end_token": "is in none of the targets",
    "trainer_reads_the_wrong_column": "every target of the loss was 1.",
    "a_mask_of_ones_undoes_packing_under_checkpointing": "`model.layers.0.self_attn`",
    "the_mask_stays_in_its_dataclass": "`batch.mask` does not hide it",
    "batch_first_is_forgotten_at_a_round_length": "takes the 4 examples of a batch",
    "each_micro_batch_keeps_one_row": "The loader draws 4 rows",
    "bert_at_a_rate_for_an_mlp": "hardly any gradient has reached",
    "classifier_is_built_from_a_saved_config": "the learning rate is a fine-tune's, 2e-05",
}
FILES = ("targets_and_evaluation", "targets_and_weights", "real.batches")
NAMES = [name for name, case in CASES.items() if case.run.__module__.endswith(FILES)]


def headline(name, **how):
    (finding,) = [f for f in reports.warnings_among(reports.trial(name, **how)) if not f.caused_by]
    assert finding.kind == CASES[name].kind
    return finding


@pytest.mark.parametrize("name", PLAIN)
def test_the_cause_is_the_only_headline(name, device):
    assert PLAIN[name] in headline(name, device=device.type).message


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_the_same_holds_in_real_models(name):
    assert REAL[name] in headline(name).message


@pytest.mark.slow
def test_a_mask_is_read_on_a_device_too(standin):
    name = "a_mask_of_ones_undoes_packing_under_checkpointing"
    assert REAL[name] in headline(name, device="standin").message


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "every_name_falls_back_on_class_zero",
        "channels_are_moved_by_a_view",
        "sorted_rows_are_split_unshuffled",
    ],
)
def test_the_same_holds_when_compiled(name):
    assert PLAIN[name] in headline(name, compiled=True).message


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_cures_and_look_alikes_are_silent(name):
    assert reports.warnings_among(reports.trial(name, faulty=False)) == []


def test_an_evaluation_is_blamed_by_its_line_and_step():
    finding = headline("only_training_images_are_normalised")
    path, _, line = finding.source.rpartition(":")
    assert (linecache.getline(path, int(line)).strip(), finding.step) == (
        "model(placed(inputs))",
        30,
    )


def test_constant_targets_end_when_another_comes():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pug.init():
        for step in range(30):
            x, y = batch(32)
            F.cross_entropy(model(x), y * (step > 24)).backward()
            optimizer.step()
            optimizer.zero_grad()
    (finding,) = [f for f in pug.load().findings if f.kind == "constant_targets"]
    assert (finding.step, finding.resolved) == (2, True)


def test_a_frozen_table_of_positions_that_is_all_zeros():
    model = mlp()
    model.pos_embed = nn.Parameter(torch.zeros(1, 16, 8), requires_grad=False)
    with pug.init():
        train(4, model)
    (finding,) = pug.load().findings
    assert finding.kind == "uninitialised_buffer" and "`pos_embed` is all zeros" in finding.message


def train_and_evaluate(device):
    model, (x, y) = mlp().to(device), (t.to(device) for t in batch(32))
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), waits()
    for _ in range(5):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model.eval()(100 * x)
    return waits() - before


def test_looking_at_an_evaluation_does_not_wait_for_the_device(standin):
    with pug.init():
        assert train_and_evaluate(standin) == 0
    assert warnings_of(pug.load()) == ["eval_input_scale"]


def test_a_device_that_fails_after_an_evaluation_does_not_switch_capture_off(standin, monkeypatch):
    def fail(flat):
        raise RuntimeError("CUDA error: device-side assert triggered")

    with pug.init():
        monkeypatch.setattr(deferred, "_to_host", fail)
        train_and_evaluate(standin)
    run = pug.load().run
    assert (run.steps, {note.topic for note in run.notes}) == (5, {"coverage"})


@pytest.mark.parametrize(("factor", "status"), [(0, "could_not_check"), (1, "passed")])
def test_a_few_equal_targets_of_two_classes_are_not_called_checked(factor, status):
    model = nn.Sequential(mlp(), nn.Tanh(), nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pug.init():
        for _ in range(20):
            x, y = batch()
            F.cross_entropy(model(x), y % 2 * factor).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [c.status for c in pug.load().checks if c.kind == "constant_targets"] == [status]


@pytest.mark.slow
def test_a_closing_token_that_generation_does_not_know_is_noted():
    (note,) = reports.trial("turns_close_with_a_token_of_their_own")
    assert (note.kind, note.severity) == ("end_token_masked", "info")
    assert note.advice.startswith("Add 2 to generation_config.eos_token_id")
