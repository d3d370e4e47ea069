"""Where a fit's metrics go: metrics.jsonl, loggers and services."""
