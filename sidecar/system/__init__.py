"""Reads the machine, and knows nothing of training."""
