"""The run's incidents: their store, cause and effect, redaction, and what to announce."""
