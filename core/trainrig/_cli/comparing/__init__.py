"""`engine runs`."""
