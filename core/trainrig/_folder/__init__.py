"""The run folder: its record, its history and its locks."""
