"""The tensorboard sink."""

from pulsegrad.parts import Sink


class TensorBoardSink(Sink):
    name = "tensorboard"
