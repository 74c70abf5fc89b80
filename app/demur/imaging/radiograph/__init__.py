"""Converts a radiograph's stored values to the input of a chest network."""
