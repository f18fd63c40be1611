"""The fast path gives way when it is asked to, and goes on where it left off."""

import threading
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pulsegrad as pug
from pulsegrad.capture.intercept import shortcut
from pulsegrad.capture.step.fast.path import FastPath
from pulsegrad.capture.step.sample_planner import SamplePlanner
from pulsegrad.session.api import current
from tests.helpers import batch, mlp, on_another_thread


@pytest.fixture
def loop(device, monkeypatch):
    """A model, and a function that trains it. Its next step, the 69th, takes the fast path."""
    monkeypatch.setattr("pulsegrad.capture.step.recorder._SLOW", 3600)
    monkeypatch.setattr("pulsegrad.session.worker._PERIOD", 3600)
    torch.manual_seed(0)
    model, (x, y) = mlp().to(device), [tensor.to(device) for tensor in batch(16)]
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def train(steps):
        for _ in range(steps):
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    pug.init(sample_every=1000)
    train(68)
    assert path()
    return model, train


def path():
    return current().dispatcher._guard._shortcut.usable


def stored():
    current().close()
    return pug.load().window()


def test_a_request_for_a_sample_is_met_at_once(loop):
    _, train = loop
    path().planner.request()
    train(2)
    assert [step.number for step in stored().samples] == [1, 70]


def test_another_thread_waits_until_the_path_has_finished_with_a_call(loop, monkeypatch):
    _, train = loop
    order, is_waiting, take_step, leave = [], threading.Event(), FastPath.take_step, FastPath.leave
    other = threading.Thread(target=current().dispatcher._guard.end_fast_path)

    def take_while_the_other_waits(*call):
        if not order:
            other.start()
            assert is_waiting.wait(60)
        is_taken = take_step(*call)
        order.append("taken")
        return is_taken

    monkeypatch.setattr(shortcut, "_PATIENCE", 3600)
    monkeypatch.setattr(shortcut, "sleep", lambda seconds: is_waiting.set())
    monkeypatch.setattr(FastPath, "take_step", take_while_the_other_waits)
    monkeypatch.setattr(FastPath, "leave", lambda path: (order.append("left"), leave(path)))
    train(1)
    other.join()
    train(5)
    assert order[:2] == ["taken", "left"]
    assert list(stored().series("loss").steps) == list(range(1, 75))


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_model_is_still_known_after_a_full_step_unless_its_forward_was_replaced(loop, is_patched):
    model, train = loop
    if is_patched:
        model.forward = model.forward
    train(12)  # Step 80 takes the full path.
    assert list(path().calls.modules) == ([] if is_patched else [id(model)])


@pytest.mark.parametrize("spike", [136, 140])
def test_a_model_that_moves_to_a_device_keeps_its_random_state_through_an_incident(standin, spike):
    def weights(disabled):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with pug.init(sample_every=1000, disabled=disabled):
            for step in range(1, 146):
                device = "cpu" if step < 136 else "standin"
                if step == 136:
                    model.to(device)
                x, y = torch.randn(16, 8), torch.randn(16, 1)
                y[3] += 60 * (step == spike)
                nn.functional.mse_loss(model(x.to(device)).cpu(), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        return model[0].weight.cpu()

    assert torch.equal(weights(disabled=True), weights(disabled=False))
    assert [incident.step for incident in pug.load().incidents] == [spike]


@pytest.mark.parametrize("change", ["a new thread trains", "another thread runs backward"])
def test_a_bad_row_is_named_in_the_step_after_a_change_of_thread(change):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    targets = torch.randn(16 * 190, 1)
    targets[bad_row := 16 * 188 + 3] = 60
    batches = iter(DataLoader(TensorDataset(torch.randn(len(targets), 8), targets), 16))

    def train(steps):
        for x, y in islice(batches, steps):
            # The batch is changed, so only the numbers of the nodes lead to it.
            nn.functional.mse_loss(model(x * 1.1 + 0.01), y * 1.1 + 0.01).backward()
            optimizer.step()
            optimizer.zero_grad()

    with pug.init(sample_every=1000):
        if change == "a new thread trains":
            on_another_thread(train, 188)
            on_another_thread(train, 2)
        else:
            train(188)
            on_another_thread(lambda: torch.ones(3, requires_grad=True).sum().backward())
            train(2)
    assert [(found.step, found.rows) for found in pug.load().incidents] == [(189, (bad_row,))]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    every=st.none() | st.integers(1, 90),
    requests=st.sets(st.integers(1, 400), max_size=4),
    promises=st.dictionaries(st.integers(1, 400), st.integers(-3, 40), max_size=4),
)
def test_a_sleeping_planner_misses_no_sample(every, requests, promises):
    def samples(sleeps):
        planner, found = SamplePlanner(every, budget=1e-12), []
        for count in range(1, 450):
            if count in requests:
                planner.request()
            if count in promises:
                planner.promise(count + promises[count])
            if found[-1:] == [count]:
                planner.schedule.sampled(count, 0.001)
            elif sleeps and count < planner.wake_at:
                continue
            if planner.next_is_due(count):
                found.append(count + 1)
            planner.sleep(count + 16)
        return found

    assert samples(sleeps=True) == samples(sleeps=False)
