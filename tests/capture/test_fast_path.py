"""The fast path records what the full path does, on every device."""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import pulsegrad as pug
from benchmarks.standin import late
from pulsegrad.capture.step.fast.path import FastPath
from pulsegrad.capture.step.sample_planner import SamplePlanner
from pulsegrad.session.api import current
from tests.capture.fast_kit import InParts, batch_for, deep, loss_of, routine, troubles
from tests.helpers import DEVICES, mlp, on_another_thread

STEPS, ODD = 62, 43


MODELS = {
    "plain": mlp,
    "clipping and batch norm": lambda: mlp().insert(2, nn.BatchNorm1d(16)),
    "in parts": InParts,
    "deep, with clipping": deep,
    "groups": mlp,
    "groups, a frozen layer and clipping": lambda: mlp().insert(
        2, nn.Linear(16, 16).requires_grad_(False)
    ),
}


SETUPS = [
    *((kind, "cpu", nullcontext) for kind in MODELS),
    *(("plain", device, nullcontext) for device in DEVICES[1:]),
    ("clipping and batch norm", "standin", late),
    ("deep, with clipping", "standin", late),
    ("groups, a frozen layer and clipping", "standin", nullcontext),
    ("groups, a frozen layer and clipping", "standin", late),
    ("clipping and a device that lags", "standin", nullcontext),
]


def accumulate(model, optimizer):
    loss_of(model).backward()
    routine(model, optimizer)


def discard_a_pass(model, optimizer):
    loss_of(model).backward()
    optimizer.zero_grad()
    routine(model, optimizer)


def discard_a_pass_in_place(model, optimizer):
    loss_of(model).backward()
    optimizer.zero_grad(set_to_none=False)
    routine(model, optimizer)


def clip(model, optimizer):
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()


def without_clipping(model, optimizer):
    loss_of(model).backward()
    optimizer.step(closure=None)
    optimizer.zero_grad()


def clip_a_part(model, optimizer):
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model[-1].parameters(), 0.01)
    optimizer.step(None)
    optimizer.zero_grad()


def skip_a_nan(model, optimizer):
    (loss_of(model) * torch.nan).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.zero_grad()


def skip_a_nan_output(model, optimizer):
    model(batch_for(model)[0] * torch.nan).mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.zero_grad()


def leap_after_clipping(model, optimizer):
    routine(model, optimizer, before_step=lambda: optimizer.param_groups[0].update(lr=3e-3))


def call_twice(model, optimizer):
    loss_of(model)
    routine(model, optimizer)


def with_closure(model, optimizer):
    optimizer.step(lambda: loss_of(model).backward())
    optimizer.zero_grad()


def update_raises(model, optimizer):
    with optimizer.register_step_pre_hook(lambda *call: 1 / 0), pytest.raises(ZeroDivisionError):
        routine(model, optimizer)
    optimizer.zero_grad()


def drop_a_nan_output(model, optimizer):
    model(batch_for(model)[0] * torch.nan)
    routine(model, optimizer)


def update_on_another_thread(model, optimizer):
    loss_of(model).backward()
    on_another_thread(optimizer.step)
    optimizer.zero_grad()


def end_the_path_from_another_thread(model, optimizer):
    end = current().dispatcher._guard.end_fast_path
    with optimizer.register_step_pre_hook(lambda *call: on_another_thread(end)):
        routine(model, optimizer)


def change(action):
    return lambda model, optimizer: (action(model, optimizer), routine(model, optimizer))


ODD_STEPS = {
    "none": routine,
    "accumulation": accumulate,
    "discarded pass": discard_a_pass,
    "pass discarded in place": discard_a_pass_in_place,
    "clipping": clip,
    "skipped nan": skip_a_nan,
    "skipped nan output": skip_a_nan_output,
    "rate leaps after clipping": leap_after_clipping,
    "unused call": call_twice,
    "closure": with_closure,
    "update raises": update_raises,
    "step on another thread": partial(on_another_thread, routine),
    "update on another thread": update_on_another_thread,
    "ended by another thread": end_the_path_from_another_thread,
    "dropped nan": drop_a_nan_output,
    "no backward": lambda model, optimizer: optimizer.step(),
    "short batch": lambda model, optimizer: routine(model, optimizer, size=3),
    "spike": lambda model, optimizer: routine(model, optimizer, factor=1e3),
    "zero loss": lambda model, optimizer: routine(model, optimizer, factor=0.0),
    "nan": lambda model, optimizer: routine(model, optimizer, factor=torch.nan),
    "new rate": change(lambda model, optimizer: optimizer.param_groups[0].update(lr=1e-5)),
    "frozen layer": change(lambda model, optimizer: model[0].requires_grad_(False)),
    "thawed layer": change(lambda model, optimizer: model.requires_grad_(True)),
    "empty group": change(lambda model, optimizer: optimizer.add_param_group({"params": []})),
    "no clipping": without_clipping,
    "clipping of a part": clip_a_part,
    "lost state": change(lambda model, optimizer: optimizer.state.clear()),
}


@contextmanager
def behind_from_backward_on(model):
    """The device keeps up with the forward pass, so the loss comes at once and the norms do not."""
    with ExitStack() as block:

        def fall_behind(gradient):
            block.enter_context(late())

        with model[-1].weight.register_hook(fall_behind):
            yield


def in_groups(model):
    """As Trainer makes them: of the trainable parameters, and only weights decay."""
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in trained if p.dim() == 1]},
    ]


def window_of(odd_step, kind, device):
    torch.manual_seed(0)
    model = MODELS.get(kind, mlp)().to(device)
    model.clips = "clipping" in kind
    optimizer = torch.optim.Adam(in_groups(model) if "groups" in kind else model.parameters(), 1e-3)
    with pug.init(sample_every=55) as session:
        for step in range(1, STEPS + 1):
            lags = "lags" in kind and step % 3
            with behind_from_backward_on(model) if lags else nullcontext():
                (odd_step if step == ODD else routine)(model, optimizer)
    return pug.load(session.run.id).window()


@pytest.mark.slow
@pytest.mark.parametrize("odd_step", ODD_STEPS.values(), ids=ODD_STEPS)
@pytest.mark.parametrize(("kind", "device", "pace"), SETUPS, indirect=["device"])
def test_both_paths_give_the_same_window(odd_step, kind, device, pace, monkeypatch):
    monkeypatch.setattr("pulsegrad.capture.step.fast.full_steps._ALL_UP_TO", 22)
    monkeypatch.setattr("pulsegrad.session.worker._PERIOD", 3600)
    # Detectors ask for samples from their own thread, so at a step that varies.
    monkeypatch.setattr(SamplePlanner, "request", lambda planner: None)
    taken, take_step = [], FastPath.take_step
    monkeypatch.setattr(
        FastPath, "take_step", lambda *call: taken.append(take_step(*call)) or taken[-1]
    )
    with pace():
        fast = window_of(odd_step, kind, device)
    assert sum(taken) > 10
    monkeypatch.setattr(FastPath, "fits", lambda *call: False)
    with pace():
        full = window_of(odd_step, kind, device)

    assert list(fast.steps) == list(full.steps) == list(range(1, STEPS + 1))
    rates = {stat for window in (fast, full) for stat in window.run_stats if stat.startswith("lr")}
    for stat in ("loss", "grad_norm", "clip_coef", "clip_max_norm", "skipped", *rates):
        np.testing.assert_array_equal(fast.series(stat).steps, full.series(stat).steps)
        np.testing.assert_allclose(fast.series(stat).values, full.series(stat).values, rtol=1e-6)
    norms = fast.table("grad_norm"), full.table("grad_norm")
    assert norms[0].modules == norms[1].modules
    np.testing.assert_array_equal(norms[0].observed, norms[1].observed)
    np.testing.assert_allclose(norms[0].values, norms[1].values, rtol=1e-6)
    assert {event.name for event in fast.events} == {event.name for event in full.events}
    assert troubles(fast) == troubles(full)
