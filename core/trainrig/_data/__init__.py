"""Loaders whose batches depend on the seed and the position alone, so that they resume and shard."""
