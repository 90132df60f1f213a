"""The stored run: its format, and writing, finding and pruning it."""
