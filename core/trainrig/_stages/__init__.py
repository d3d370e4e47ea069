"""A config's run: its stages, branches, evaluations and checks."""
