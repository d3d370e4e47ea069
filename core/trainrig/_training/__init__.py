"""Runs a plan on this process: training stage by stage, testing and predicting."""
