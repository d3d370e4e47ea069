"""`engine status`."""
