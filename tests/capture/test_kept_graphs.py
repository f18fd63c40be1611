"""What capture keeps of a call holds no graph that the loop has dropped."""

import weakref
from collections import UserDict, defaultdict
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pulsegrad as pug
from tests.helpers import batch


@pytest.mark.parametrize("evaluations", [1, 20])
@pytest.mark.parametrize("steps_before", [0, 3, 60])
def test_a_graph_that_the_loop_drops_is_freed(device, steps_before, evaluations):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def loss():
        x, y = (tensor.to(device) for tensor in batch())
        return nn.functional.cross_entropy(model[1](model[0](x).tanh()), y)

    def fit(steps):
        for _ in range(steps):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()

    with pug.init():
        fit(steps_before)
        model.eval()
        for _ in range(evaluations):
            loss()  # Without no_grad.
        model.train()
        # A graph that is still alive knows the old shapes, and makes the next backward pass fail.
        for weight in (*model[0].parameters(), model[1].weight):
            weight.data = torch.cat([weight.data] * 2, dim=int(weight is model[1].weight))
        fit(5)
    assert len(pug.load().series("loss")) == steps_before + 5


@pytest.mark.parametrize("masks", [False, True])
def test_a_state_that_the_model_detaches_holds_no_chain_of_graphs(device, masks):
    class Cell(nn.Linear):
        def forward(self, state):
            return super().forward(state.detach()).tanh()

    class Mark:
        pass

    cell, state, marks = Cell(4, 4).to(device), torch.ones(2, 4).to(device), weakref.WeakSet()
    optimizer = torch.optim.SGD(cell.parameters(), 0.01)
    with pug.init():
        for _ in range(100):
            state = cell(state * 1 if masks else state)
            marks.add(state.grad_fn.metadata.setdefault("mark", Mark()))
            state.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert 1 <= len(marks) <= (18 if masks else 3)


def test_a_loop_may_unroll_a_cell_for_thousands_of_calls():
    cell = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(cell.parameters(), 0.01)
    with pug.init():
        for _ in range(2):
            state = torch.ones(1, 4)
            for _ in range(5000):
                state = cell(state).tanh()
            state.sum().backward()
            optimizer.step()
    assert (pug.load().run.steps, pug.load().run.notes) == (2, ())


class Features(dict):
    """Like many a project's own container, it cannot be built from a dict."""

    def __init__(self, *, hidden):
        super().__init__(hidden=hidden)


class Wrapped(UserDict):
    def __init__(self, *, hidden):
        super().__init__(hidden=hidden)


@pytest.mark.parametrize(
    "container", [Features, Wrapped, partial(defaultdict, list), SimpleNamespace]
)
def test_activations_may_be_passed_on_in_any_container(container):
    class Head(nn.Linear):
        def forward(self, given):
            return super().forward(given["hidden"] if isinstance(given, Mapping) else given.hidden)

    model = nn.ModuleList([nn.Linear(8, 16), Head(16, 3)])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pug.init():
        for _ in range(30):
            x, y = batch()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model[1](container(hidden=model[0](x))), y).backward()
            optimizer.step()
    assert (len(pug.load().series("loss")), pug.load().run.notes) == (30, ())
