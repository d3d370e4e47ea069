"""Every private Lightning name, instance patch and matched message. tests/core/test_lightning_internals.py guards them.

The Trainer's own loops do the training. The subclasses here ask a `Setup` for a stage's objects, and tell an
`Observer` about the moments that callbacks cannot see: the clean boundaries between steps and epochs, where a
run can be saved and resumed without Lightning's restart logic.
"""
