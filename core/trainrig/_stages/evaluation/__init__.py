"""Validating, testing and predicting with a run's weights."""
