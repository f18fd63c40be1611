from pulsegrad.records import Kind

KINDS = (Kind("stall", "Steps stopped for far longer than is usual for this run."),)
