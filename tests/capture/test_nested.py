"""Tensors are found inside what models take and return."""

import pytest
import torch
from torch import nn

import pulsegrad as pug
from pulsegrad.capture.tensors.nested import map_tensors, named_tensors


class Unrolled(nn.Linear):
    """It returns one tensor for each time step."""

    def forward(self, x):
        return list(super().forward(x).unbind(1))


def test_a_module_that_returns_a_long_list_is_observed(device):
    model, x = Unrolled(4, 4).to(device), torch.randn(8, 300, 4, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with pug.init(sample_every=1):
        for _ in range(2):
            first, *_ = model(x)
            first.square().mean().backward()
            optimizer.step()
    seen = pug.load().table("act_max").values
    assert seen.tolist() == [[pytest.approx(first.abs().max().item())]]


def test_a_long_list_is_kept_whole_and_is_not_searched():
    batch = {"x": torch.zeros(1), "rows": [torch.zeros(1)] * 300}
    changed = map_tensors(torch.ones_like, batch)
    assert [name for name, _ in named_tensors(batch)] == ["x"]
    assert changed["x"] == 1 and changed["rows"] is batch["rows"]
