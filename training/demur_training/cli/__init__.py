"""The `demur-train` command."""
