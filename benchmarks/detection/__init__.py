"""Scores the detectors on real trainings. Each run's label comes from how it was built."""
