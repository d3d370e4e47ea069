"""Writes, ranks and reads checkpoints."""
