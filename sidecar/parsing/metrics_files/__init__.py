"""Metrics-file formats, each read incrementally."""
