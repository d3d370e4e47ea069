"""Reads, merges and types configs, and remembers where each value came from. Imports no torch."""
