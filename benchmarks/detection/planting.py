"""Ways to put a fault into a training at a chosen step."""

from torch import nn

from benchmarks.detection import tasks


def at(when, act):
    """A ``before`` that acts once."""
    return lambda step, optimizer: act(optimizer) if step == when else None


def batches(first, last, alter):
    return lambda step, x, y: alter(x, y) if first <= step <= last else (x, y)


def set_rate(lr):
    return lambda optimizer: optimizer.param_groups[0].update(lr=lr)


class Apply(nn.Module):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def spliced(place, **shape):
    """An MLP with a function in the middle, which at first does nothing."""
    task = tasks.mlp(**shape)
    task.model.insert(place, middle := Apply())
    return task, lambda function: lambda _: setattr(middle, "function", function)
