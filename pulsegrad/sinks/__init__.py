"""The built-in sinks. Pass one to ``init(sinks=[...])`` to configure it in code."""

from pulsegrad.hookspecs import hookimpl
from pulsegrad.parts import Sink
from pulsegrad.sinks.console import ConsoleSink
from pulsegrad.sinks.mlflow import MlflowSink
from pulsegrad.sinks.sqlite import SqliteSink
from pulsegrad.sinks.tensorboard import TensorBoardSink
from pulsegrad.sinks.wandb import WandbSink

__all__ = ["ConsoleSink", "MlflowSink", "SqliteSink", "TensorBoardSink", "WandbSink"]


@hookimpl
def pulsegrad_sinks() -> list[type[Sink]]:
    """Offer them all. None imports its tracker's library until it is used."""
    return [SqliteSink, ConsoleSink, WandbSink, MlflowSink, TensorBoardSink]
