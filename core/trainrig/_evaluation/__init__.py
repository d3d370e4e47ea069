"""Validates, tests and predicts with weights that training has left."""
