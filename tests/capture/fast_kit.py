"""Models and steps for the tests of the fast path."""

from torch import nn

from pulsegrad.capture.tensors.norms import FEW
from tests.helpers import batch, mlp


class InParts(nn.Sequential):
    """The loop calls its parts by themselves, and one of them attends."""

    def __init__(self):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        super().__init__(
            nn.Linear(1, 8), layer, nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 3))
        )

    def __call__(self, x):
        return self[2](self[1](self[0](x[..., None])).flatten(1))


class Residual(nn.Linear):
    def forward(self, x):
        return x + 0.1 * super().forward(x).tanh()


def deep():
    """It has so many like tensors that the CPU reads them in stacks, out of their order."""
    return nn.Sequential(*(Residual(8, 8) for _ in range(FEW // 2)), *mlp())


def batch_for(model, size=16):
    return [tensor.to(next(model.parameters()).device) for tensor in batch(size)]


def loss_of(model, size=16):
    x, y = batch_for(model, size)
    return nn.functional.cross_entropy(model(x), y)


def routine(model, optimizer, size=16, factor=1.0, before_step=lambda: None):
    loss = loss_of(model, size)
    (loss if factor == 1 else loss * factor).backward()
    if model.clips:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    before_step()
    optimizer.step()
    optimizer.zero_grad()


def troubles(window):
    """The first step of each. Spoiled buffers are reported again at every full step."""
    names = ("incident", "non_finite", "short_batch")
    latest_first = [event for event in reversed(window.events) if event.name in names]
    return {(event.name, event.data.get("where")): event.step for event in latest_first}
