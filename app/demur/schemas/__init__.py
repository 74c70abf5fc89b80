"""Pydantic models of results, prediction options, model cards and preprocessing."""
