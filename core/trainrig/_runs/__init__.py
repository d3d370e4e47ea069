"""The run folder on disk. Imports no torch."""
