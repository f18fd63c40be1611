"""Runs on disk: a folder each, with one SQLite file and one writer."""

from pulsegrad.store.catalog import load
from pulsegrad.store.reader import StoredRun

__all__ = ["StoredRun", "load"]
