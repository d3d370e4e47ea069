"""Devices, the ranks' collectives, and what the ranks must agree on."""
