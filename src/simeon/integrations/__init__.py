"""Simeon inside other frameworks."""
