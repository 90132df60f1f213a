"""Where results go: one file for each destination, each reading an immutable snapshot."""
