"""The light check: from a config and the registry to a frozen plan. Imports no torch."""
