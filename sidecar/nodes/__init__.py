"""One verdict for a job on several nodes, reached through a folder that they share."""
