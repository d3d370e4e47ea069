"""`engine clean`."""
