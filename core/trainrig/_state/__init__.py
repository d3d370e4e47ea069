"""State that is in no `state_dict`: found by observation, saved with the checkpoint, and put back in place."""
