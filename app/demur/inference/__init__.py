"""Inference engines. `Engine.submit` handles queueing, core sharing and batching."""
