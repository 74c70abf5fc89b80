"""Comparable tools, each configured as its documentation recommends."""
