"""Incidents as text, as a page and as metrics. No I/O."""
