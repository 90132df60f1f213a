"""Finds checkpoints on the disk, checks their weights, and copies one aside."""
