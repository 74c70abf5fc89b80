"""Writes bundles, and tracks the data and the run that made them."""
