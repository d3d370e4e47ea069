"""Builds the objects of one stage, and the Trainer that runs them."""
