"""Makes the stock Trainer of a user's own script resumable."""
