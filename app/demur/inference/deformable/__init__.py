"""Tap geometry of the deformable convolutions, and their graph rewrite for the CPU."""
