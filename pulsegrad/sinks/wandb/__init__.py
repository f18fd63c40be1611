"""The wandb sink."""

from pulsegrad.parts import Sink


class WandbSink(Sink):
    name = "wandb"
