"""Errors in the log and in the exit status: which of them the job got past, and which ended it."""
