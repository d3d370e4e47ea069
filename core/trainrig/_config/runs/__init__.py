"""What a config means for a run folder: its copy there, its sources, and what may change on resume."""
