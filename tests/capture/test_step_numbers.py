"""What counts as a step, and when the count begins again."""

import copy

import pytest
import torch
from torch.nn import functional as F

import pulsegrad as pug
from tests.helpers import batch, loss_of, mlp, stored_runs, train, warnings_of

Adam = torch.optim.Adam


def test_two_optimizers_that_are_replaced_together_still_take_one_step():
    model = mlp()
    with pug.init():
        for rate in (1e-3, 1e-4):
            first = torch.optim.Adam(model[0].parameters(), rate)
            second = torch.optim.SGD(model[2].parameters(), 0.1)
            for _ in range(5):
                loss_of(model).backward()
                first.step()
                second.step()
                model.zero_grad()
    run = pug.load()
    assert (run.run.steps, run.series("lr").values.tolist()) == (10, [1e-3] * 5 + [1e-4] * 5)


@pytest.mark.parametrize(
    ("steps", "restores_weights", "lengths", "resets"),
    [(60, True, [60] * 3, False), (60, False, [180], True), (12, True, [36], True)],
    ids=["folds", "only the state is lost", "adaptation at test time"],
)
def test_an_optimizer_that_is_restored_with_its_model_begins_another_run(
    steps, restores_weights, lengths, resets, device
):
    with pug.init():
        model = mlp().to(device)
        optimizer = Adam(model.parameters(), 1e-2)
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        for _ in range(3):
            model.load_state_dict(weights if restores_weights else model.state_dict())
            optimizer.load_state_dict(state)
            for _ in range(steps):
                x, y = batch()
                optimizer.zero_grad()
                F.cross_entropy(model(x.to(device)), y.to(device)).backward()
                optimizer.step()
    runs = stored_runs()
    assert [run.series("loss").steps.tolist() for run in runs] == [
        list(range(1, length + 1)) for length in lengths
    ]
    assert [warnings_of(run) for run in runs] == [["optimizer_reset"] * resets] * len(runs)


@pytest.mark.parametrize(
    ("kind", "asks_at_first_start", "resumed_at"),
    [
        (torch.optim.AdamW, False, 9),
        (torch.optim.AdamW, True, 10),  # Adam's saved count includes the empty step.
        (torch.optim.SGD, True, 1),
    ],
)
def test_the_empty_step_of_a_distributed_checkpoint_is_no_step(
    kind, asks_at_first_start, resumed_at
):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    saved = None
    for _ in range(2):
        with pug.init(name="job"):
            model = mlp()
            optimizer = kind(model.parameters(), 1e-2)
            if saved or asks_at_first_start:
                get_state_dict(model, optimizer)
            if saved:
                set_state_dict(
                    model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1]
                )
            for _ in range(2):
                train(4, model, optimizer=optimizer)
                saved = get_state_dict(model, optimizer)
    first, second = stored_runs()
    assert first.series("loss").steps.tolist() == list(range(1, 9))
    assert (second.run.first_step, second.run.steps) == (resumed_at, 8)
    assert (second.run.config["optimizer.lr"], warnings_of(second)) == (1e-2, [])


@pytest.mark.parametrize("resizes", [False, True])
def test_a_new_optimizer_is_not_blamed_for_state_that_would_not_fit(resizes, device):
    with pug.init():
        model = train(20, mlp().to(device), device=device)
        for weight in model[2].parameters() if resizes else ():
            weight.data = torch.cat([weight.data, weight.data[:1] * 0])
        train(20, model, device=device)
    assert warnings_of(pug.load()) == ([] if resizes else ["optimizer_reset"])
