"""The fast path gives way when it is asked to, and goes on where it left off."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pulsegrad as pug
from pulsegrad.capture.intercept import shortcut
from pulsegrad.capture.step.fast.path import FastPath
from pulsegrad.capture.step.sample_planner import SamplePlanner
from pulsegrad.session.api import current
from tests.helpers import batch, mlp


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
