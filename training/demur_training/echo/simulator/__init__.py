"""Generates synthetic echo studies for demos and pipeline tests. Does not import torch."""
