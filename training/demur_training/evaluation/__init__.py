"""Metrics, precision checks and reports for a bundle on labelled data."""
