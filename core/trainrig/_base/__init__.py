"""Errors and terminal output."""
