"""The `distil` recipe: a student learns its teachers' cached logits and class activation maps."""
