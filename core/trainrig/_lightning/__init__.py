"""Every use of a private Lightning name. tests/core/test_lightning_internals.py guards each one.

The Trainer's own loops do the training. The subclasses here tell an `Observer` about the moments that
callbacks cannot see: the clean boundaries between steps and epochs, where a run can be saved and taken up
again without Lightning's restart logic, and the end of an evaluation, where the ranks pool their results.
"""
