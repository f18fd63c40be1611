"""The mlflow sink."""

from pulsegrad.parts import Sink


class MlflowSink(Sink):
    name = "mlflow"
