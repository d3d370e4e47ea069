"""Loaders that resume and shard.

Under a config, a batch depends on the seed and its position alone. Lightning's loops iterate a `Feed` in place of each
loader: `indexed` for a map-style data set, and `stream` for anything else. A pass is one reading of a loader to its
end. An epoch has one, or several for a loader that cycles beside a longer one.

A script keeps its own loaders and their order, which `recorded` can replay.
"""
