"""How a run ended, and the evidence that outlives its process."""

from pulsegrad.crash.guard import Guard
from pulsegrad.crash.host import Host
from pulsegrad.crash.job import job_id
from pulsegrad.crash.stall import KINDS

__all__ = ["KINDS", "Guard", "Host", "job_id"]
