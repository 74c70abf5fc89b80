"""Decodes files and preprocesses their pixels. Training and serving both read their files through this package."""
