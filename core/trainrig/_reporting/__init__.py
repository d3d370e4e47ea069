"""Tells people and loggers how a run is going."""
