"""Finds the plugins and the components they give. Imports no torch."""
