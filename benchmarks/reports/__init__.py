"""Faults that people report in public, each with its cure, and healthy runs that resemble them.

``plain`` has the cases in plain PyTorch and ``real`` those with other libraries' classes.
``kit`` has the models and data that they share.
"""
