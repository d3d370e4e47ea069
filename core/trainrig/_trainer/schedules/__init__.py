"""Schedulers whose saved state no longer fits, because the fit has another length or other settings."""
