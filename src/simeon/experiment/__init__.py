"""Experiment files: their schema, and reading them. Nothing here needs torch."""
