"""Features that are scaled by a statistic of the batch, and much that looks like it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.reports.case import fault, healthy
from benchmarks.reports.kit import digits
from benchmarks.reports.kit.device import compiled, placed
from benchmarks.reports.kit.loops import fit

STEPS, ROWS = 8, 32


class Scaling(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return self.scale(x)


def around(middle, width=48):
    return nn.Sequential(nn.Linear(64, width), nn.GELU(), middle, nn.Linear(width, 10))


def train(model, loss=digits.loss, loads=True):
    model = compiled(placed(model))
    loader = iter(DataLoader(digits.dataset(), ROWS, shuffle=True))
    fit(model, lambda: loss(model, *(next(loader) if loads else digits.batch(ROWS))), STEPS)


@fault("leaks", "batch_leak")
def layer_norm_without_dim(faulty):
    """A layer norm that is written by hand takes its mean and deviation over everything."""
    over = {} if faulty else {"dim": -1, "keepdim": True}
    train(around(Scaling(lambda x: (x - x.mean(**over)) / (x.std(**over) + 1e-5))), loads=False)


@fault("leaks", "batch_leak")
def feature_maps_share_their_power(faulty):
    """Images are multiplied by the inverse root of the batch's mean square."""
    over = {} if faulty else {"dim": (1, 2, 3), "keepdim": True}
    scaling = Scaling(lambda x: x * torch.rsqrt(x.pow(2).mean(**over) + 1e-6))
    stem = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3), nn.GELU()]
    train(nn.Sequential(*stem, scaling, nn.Flatten(), nn.Linear(144, 10)), loads=False)


@fault("leaks", "batch_leak")
def normalised_along_the_batch(faulty):
    """F.normalize is given dim=0."""
    train(around(Scaling(lambda x: F.normalize(x, dim=0 if faulty else 1))))


@healthy("leaks")
def batch_norm_by_hand():
    """It has no running statistics, as in meta-learning."""

    def standardise(x):
        centred = x - x.mean(0)
        return centred / (centred.pow(2).mean(0) + 1e-5).sqrt()

    train(around(Scaling(standardise)))


class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("power", torch.ones(()))

    def forward(self, x):
        if not self.training:
            return x / self.power.sqrt()
        power = x.square().mean()
        self.power.lerp_(power.detach(), 0.1)
        return x / power.sqrt()


@healthy("leaks")
def one_scale_with_a_running_average():
    """Evaluation goes by the average."""
    train(around(RunningScale()))


@healthy("leaks")
def as_many_features_as_rows():
    """Each row is divided by its own norm, in a square table."""
    train(around(Scaling(lambda x: x / x.norm(dim=1)[:, None]), width=ROWS))


class UnitWeights(nn.Linear):
    def forward(self, x):
        return F.linear(x, 4 * self.weight / self.weight.norm(), self.bias)


@healthy("leaks")
def weights_divided_by_their_norm():
    """The matrix has as many rows as the batch."""
    train(around(nn.Sequential(UnitWeights(48, ROWS), nn.GELU(), nn.Linear(ROWS, 48))))


@healthy("leaks")
def activations_rounded_to_one_scale():
    """Quantisation divides by the batch's largest value, and multiplies by it again."""

    def rounded(x):
        scale = x.abs().max() / 127
        steps = x / scale
        return (steps + (steps.round() - steps).detach()) * scale

    train(around(Scaling(rounded)))


@healthy("leaks")
def loss_standardises_over_the_batch():
    """A penalty on correlations, as in Barlow Twins."""

    def loss(model, x, y):
        scores = model(placed(x))
        unit = scores / scores.norm(dim=0)
        whole = scores / scores.std()
        penalty = (unit.T @ unit).square().mean() + (whole @ whole.detach().T).square().mean() / 100
        return F.cross_entropy(scores, placed(y)) + 0.1 * penalty

    train(digits.mlp(), loss)


@healthy("leaks")
def nodes_share_one_scale():
    """PairNorm, in a graph network that keeps its neighbours to itself."""
    neighbours = placed(torch.eye(ROWS) + 0.1 * torch.eye(ROWS).roll(1, 0))

    def spread(x):
        return neighbours @ (x / x.square().sum(1).mean().sqrt())

    def spread_first(x):
        x = x + 0.1 * x[placed(torch.arange(ROWS).roll(1))]
        return x / x.square().sum(1).mean().sqrt()

    train(around(Scaling(spread)), loads=False)
    train(around(Scaling(spread_first)), loads=False)


@healthy("leaks")
def transmitter_with_a_power_limit():
    """A learned code for a noisy channel is held to a mean power over the batch."""

    def channel(x):
        sent = x / x.square().mean().sqrt()
        return sent + 0.1 * torch.randn_like(sent)

    train(around(Scaling(channel)))


@healthy("leaks")
def bag_is_pooled_by_shares():
    """The rows are one bag, with one label."""

    def pooled(x):
        return (x * (x.exp() / x.exp().sum())).sum(0, keepdim=True) * 48

    train(around(Scaling(pooled)), lambda model, x, y: digits.loss(model, x, y[:1]))


@healthy("leaks")
def sequence_first_scaled_over_time():
    """Axis 0 is time, and each example is scaled by its own sum."""

    def loss(model, x, y):
        scores = model(placed(x).view(-1, 8, 8).transpose(0, 1))
        return F.cross_entropy(scores.mean(0), placed(y))

    scaling = Scaling(lambda x: x / x.mean(0))
    train(nn.Sequential(nn.Linear(8, 16), nn.Softplus(), scaling, nn.Linear(16, 10)), loss)
