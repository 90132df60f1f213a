"""Finds error messages, tracebacks and crash reports in a log."""
