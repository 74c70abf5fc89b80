"""Benchmarks of Demur and comparable tools. From the repository root: python -m benchmarks --help"""
