"""Steps reach the worker whole and in order, and sampling keeps to its plan."""

import gc
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pulsegrad as pug
from pulsegrad.capture.step.queue import NUMBER, RoutineSteps, StepQueue
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.step.sample_schedule import Schedule
from pulsegrad.pipeline.feed import Feed
from tests.helpers import mlp, train

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def numbers_in(items):
    for item in items:
        yield from item.table()[:, NUMBER] if type(item) is RoutineSteps else [item.number]


@QUICK
@given(st.lists(st.sampled_from(["row", "row elsewhere", "record", "collect"]), max_size=40))
def test_every_step_is_collected_once_and_in_order(actions):
    queue, added, collected = StepQueue(), {}, []
    queue.expect_rows(None, (), [], ("lr",))
    for number, action in enumerate(actions):
        if action == "collect":
            collected += [(n, i.bindings) for i in queue.collect(False) for n in numbers_in([i])]
        elif action == "record":
            queue.add(record := StepRecord(number, None))
            record.close()
            added[number] = None
        else:
            queue.add_row(number, 0.1, (1, 1, 1, 1), action)
            added[number] = action
    collected += [(n, item.bindings) for item in queue.collect(True) for n in numbers_in([item])]
    assert collected == list(added.items())


def test_steps_beyond_the_limit_are_counted_and_the_run_says_so(monkeypatch):
    monkeypatch.setattr("pulsegrad.capture.step.queue._MOST_STEPS", 100)
    monkeypatch.setattr("pulsegrad.session.worker.Worker.wake", lambda worker: None)
    monkeypatch.setattr("pulsegrad.session.worker._PERIOD", 3600)
    with pug.init() as session:
        train(130)
        session.flush(10)
    run = pug.load()
    assert list(run.window().steps) == list(range(1, 101))
    assert "30 steps could not be kept" in [note.text for note in session.run.notes]


def test_routine_steps_wait_for_the_worker_with_no_record_each(monkeypatch):
    monkeypatch.setattr("pulsegrad.capture.step.fast.full_steps._TINY", 3600)
    monkeypatch.setattr("pulsegrad.session.worker._PERIOD", 3600)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    counts = []
    with pug.init(sample_every=10_000, detectors=[]) as session:
        for steps in (640, 400):
            session.flush(10)
            train(steps, model, optimizer=optimizer)
            gc.collect()
            counts.append(sum(type(item) is StepRecord for item in gc.get_objects()))
    assert len(pug.load().window()) == 1040
    assert counts[1] < 20


@QUICK
@given(st.sets(st.integers(1, 1500), max_size=6), st.sampled_from([None, 70]))
def test_no_step_before_the_soonest_is_due(alarms, every):
    schedule, skipped = Schedule(every, 0.005), 0
    for count in range(1, 1500):
        is_early = count < schedule.soonest
        skipped += is_early
        if schedule.due(count):
            assert not is_early
            schedule.sampled(count, 1e-4)
        if count in alarms:
            schedule.alarm(count)
    assert every or skipped > 1000


def test_alarms_that_keep_coming_are_paid_for_with_routine_samples(monkeypatch):
    def samples(alarm_every):
        schedule, found = Schedule(None, 0.005), 0
        for count in range(1, 30_000):
            clock.perf_counter = clock.process_time = partial(float, count / 1000)
            if schedule.due(count):
                found += 1
                schedule.sampled(count, 0.0005)
            if count % alarm_every == 0:
                schedule.alarm(count)
        return found - 16  # Those of the first 400 steps.

    monkeypatch.setattr("pulsegrad.capture.step.sample_schedule.time", clock := SimpleNamespace())
    affordable = 0.005 * 30 / 0.003
    assert samples(alarm_every=10**9) == pytest.approx(affordable, rel=0.1)
    assert samples(alarm_every=2500) < 1.4 * affordable


def test_ctrl_c_just_after_a_routine_update_loses_no_step(monkeypatch):
    bind, model = Feed.bind, mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-7)
    with pug.init(sample_every=1000, sinks=["tensorboard"]):
        train(44, model, optimizer=optimizer)
        monkeypatch.setattr(Feed, "bind", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            train(1, model, optimizer=optimizer)
        monkeypatch.setattr(Feed, "bind", bind)
        optimizer.zero_grad()
        train(5, model, optimizer=optimizer)
    assert list(pug.load().window().steps) == list(range(1, 51))


@pytest.mark.parametrize(("growth", "is_followed"), [(3.0, True), (1.0, False)])
def test_attention_logits_that_multiply_between_samples_are_sampled_again(
    growth, is_followed, device
):
    torch.manual_seed(0)
    model = nn.MultiheadAttention(8, 1, batch_first=True).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    x = torch.randn(2, 6, 8, device=device) * 10
    with pug.init(detectors=[]) as session:
        for step in range(1, 12):
            keys = x * (growth if step >= 5 else 1)
            model(x, keys, x)[0].mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            session.flush(10)
    assert (7 in [step.number for step in pug.load().window().samples]) == is_followed
