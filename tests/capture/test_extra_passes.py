"""Whatever a forward pass keeps, and wherever it keeps it, running it again leaves no trace."""

import itertools
import queue
import threading
import tracemalloc
from collections import OrderedDict
from contextlib import nullcontext
from types import ModuleType
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

import pulsegrad as pug
from pulsegrad.capture.moments import python_state
from pulsegrad.capture.moments.calls import ModelCall, RandomState
from pulsegrad.capture.moments.python_state import _Keeper
from pulsegrad.capture.moments.rerun import leaving_no_trace
from tests.capture.frameworks import trainer_arguments
from tests.helpers import batch, mlp

HABITS = {}


def habit(make):
    """``make(model)`` gives what forward does with its activations, and a reader of the state."""
    HABITS[make.__name__] = make
    return make


@habit
def list_in_a_class(model):
    class Losses:
        collected = []  # noqa: RUF012

        @classmethod
        def add(cls, value):
            cls.collected.append(value)

    return lambda h: Losses.add(h.sum().item()), lambda: Losses.collected


ledger = ModuleType("ledger")
ledger.__file__, ledger.entries = "ledger.py", []


@habit
def list_in_another_file(model):
    ledger.entries = []
    return lambda h: [ledger.entries.append(1) for _ in range(2)], lambda: len(ledger.entries)


@habit
def module_outside_the_model(model):
    class Metric(nn.Module):
        rows = 0

        def forward(self, h):
            self.rows += len(h)

    metric = Metric()
    return lambda h: metric(h), lambda: metric.rows


@habit
def batch_norm_outside_the_model(model):
    norm = nn.BatchNorm1d(16, affine=False).to(model.first.weight.device)
    statistics = norm.running_mean, norm.running_var
    return (
        lambda h: F.batch_norm(h.detach(), *statistics, training=True),
        lambda: norm.running_var.tolist(),
    )


@habit
def slots(model):
    class Count:
        __slots__ = ("rows",)

    count = Count()
    count.rows = 0
    return lambda h: setattr(count, "rows", count.rows + len(h)), lambda: count.rows


@habit
def memory_bank(model):
    bank = np.zeros((4096, 32))
    return lambda h: np.add(bank, 1, out=bank), bank.sum


@habit
def queue_of_recent_keys(model):
    recent = OrderedDict.fromkeys(range(7))
    return lambda h: recent.move_to_end(next(iter(recent))), lambda: list(recent)


@habit
def queues_by_class(model):
    queues = [[] for _ in range(300)]
    return lambda h: queues[-1].append(1), lambda: len(queues[-1])


@habit
def sobol(model):
    engine = torch.quasirandom.SobolEngine(2)
    return lambda h: engine.draw(2), lambda: engine.draw(1).tolist()


@habit
def attribute_of_a_weight(model):
    weight = model.first.weight
    weight.uses = 0
    return lambda h: setattr(weight, "uses", weight.uses + 1), lambda: weight.uses


@habit
def hook_on_a_weight(model):
    handles = []

    def renew(h):
        if handles:
            handles.pop().remove()
        handles.append(model.first.weight.register_hook(lambda grad: grad / 2))

    return renew, lambda: len(handles)


@habit
def weight_normalised_in_place(model):
    def normalise(h):
        with torch.no_grad():
            model.last.weight.copy_(F.normalize(model.last.weight))

    return normalise, lambda: None


@habit
def cached_parametrization(model):
    parametrize.register_parametrization(model.last, "weight", nn.Tanh())
    model.around = parametrize.cached
    return lambda h: None, lambda: None


class Net(nn.Module):
    around = nullcontext

    def __init__(self):
        super().__init__()
        self.first, self.tanh, self.last = mlp()
        self.unused = nn.Linear(2, 2)  # Looking for what cuts it off takes an extra pass.

    def forward(self, x):
        hidden = self.first(x)
        self.habit(hidden)
        return self.last(self.tanh(hidden))


def fit(name, device, compiled):
    """With a NaN, which the loop skips, and so another extra pass."""
    torch.manual_seed(0)
    model = Net().to(device)
    keep, read = HABITS[name](model)
    model.habit = torch.compiler.disable(keep) if compiled else keep
    forward = torch.compile(model, backend="eager") if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(8):
        x, y = batch()
        if step == 5 and name not in ("list_in_a_class", "batch_norm_outside_the_model"):
            x[3, 0] = torch.nan
        optimizer.zero_grad()
        with model.around():
            F.cross_entropy(forward(x.to(device)), y.to(device)).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
    return [weight.tolist() for weight in model.parameters()], read()


@pytest.fixture
def alone(monkeypatch):
    """A thread that an earlier test has left behind does not count."""
    monkeypatch.setattr(python_state, "runs_on_other_threads", lambda: False)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", HABITS)
def test_training_is_as_it_would_be_unwatched(name, device, compiled, alone):
    if compiled:
        torch.compiler.reset()
    bare = fit(name, device, compiled)
    with pug.init(sample_every=1):
        assert fit(name, device, compiled) == bare
    assert [note for note in pug.load().run.notes if note.topic == "failure"] == []


def under_trainer(model, rows):
    from transformers import Trainer

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = model

        def forward(self, x, labels):
            return {"loss": F.cross_entropy(self.net(x), labels)}

    data = [{"x": x, "labels": y} for x, y in rows]
    Trainer(Classifier(), trainer_arguments(), train_dataset=data).train()


def under_lightning(model, rows):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, data):
            return F.cross_entropy(self.net(data[0]), data[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(Classifier(), torch.utils.data.DataLoader(rows, batch_size=4))


@pytest.mark.slow
@pytest.mark.parametrize("fit", [under_trainer, under_lightning])
def test_all_habits_at_once_in_a_trainer(fit, alone):
    def outcome():
        torch.manual_seed(0)
        model = Net()
        keeps, reads = zip(*(make(model) for make in HABITS.values()), strict=True)
        model.habit = lambda hidden: [keep(hidden) for keep in keeps]
        fit(model, list(zip(*batch(48), strict=True)))
        return [weight.tolist() for weight in model.parameters()], [read() for read in reads]

    bare = outcome()
    with (
        pug.init(sample_every=1),
        mock.patch.object(python_state, "_Keeper", wraps=_Keeper) as used,
    ):
        assert outcome() == bare
    assert used.called
    assert [note for note in pug.load().run.notes if note.topic == "failure"] == []


IDS, PRODUCED = itertools.count(), []


class Corpus:
    """The model holds it, but uses only its width."""

    width = 16

    def next_id(self):
        return next(IDS)

    def produce(self, asked, done):
        while asked.get():
            PRODUCED.append(1)
            done.put(True)


def test_what_forward_does_not_use_is_no_obstacle(alone):
    model = Net()
    model.corpus, model.images = Corpus(), [np.zeros((512, 512)) for _ in range(100)]
    model.habit = lambda h: model.corpus.width
    with torch.no_grad():
        model.row = model.first.weight[0]
        model.first.weight.mul_(1)  # Autograd now refuses to say anything of that view.
    tracemalloc.start()
    try:
        with leaving_no_trace(call_of(model)):
            assert tracemalloc.get_traced_memory()[0] < 20 << 20
    finally:
        tracemalloc.stop()


def test_another_threads_work_is_not_undone():
    model, asked, done = Net(), queue.Queue(), queue.Queue()
    model.corpus, model.habit = Corpus(), lambda h: model.corpus.produce
    PRODUCED.clear()
    thread = threading.Thread(target=model.corpus.produce, args=(asked, done), daemon=True)
    thread.start()
    asked.put(True)
    done.get()
    with leaving_no_trace(call_of(model)):
        asked.put(True)
        done.get()
    asked.put(False)
    thread.join()
    assert PRODUCED == [1, 1]


def call_of(model):
    return ModelCall(lambda: model, (), {}, RandomState.now(torch.device("cpu")), None, False)
