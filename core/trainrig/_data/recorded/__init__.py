"""A script's data, in the order that its own loaders give. That order is only recorded, so that it can be replayed.

A plain DataLoader over a data set with indices skips the batches that are done (`indexed`). Any other loader reads them
again and drops them (`reread`). The replay runs as soon as the loaders have been requested. It only moves forward in
time, and the resume then lays the saved attributes and generators over whatever it has moved.
"""

from trainrig._data.recorded.data import RecordedData, why_not_recordable

__all__ = ["RecordedData", "why_not_recordable"]
