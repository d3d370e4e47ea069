"""Imported by multiprocessing's fork server alone, which starts loader workers from Python 3.14 on.

It spares each worker the seconds that these imports take.
"""

import atexit
import gc
from importlib import import_module
from multiprocessing.util import register_after_fork

from trainrig._base.exit import skip_last_collection
from trainrig._data import workers

for _name in ("lightning.pytorch", "trainrig._data.indexed", "trainrig._data.stream"):
    import_module(_name)
gc.freeze()
atexit.register(skip_last_collection)
register_after_fork(workers, lambda module: module.unblock_signals_unless_worker())
