"""The echo grading networks, and evidential fusion of their outputs."""
