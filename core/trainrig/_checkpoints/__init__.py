"""Writes and reads checkpoint files."""
