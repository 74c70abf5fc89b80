"""Converts the frames of a cine to the input of an echo network."""
