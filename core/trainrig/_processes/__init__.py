"""Signals, stalls and child processes. Importing it imports neither torch nor Lightning."""
