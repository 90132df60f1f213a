"""What the job is doing: its steps, its lifecycle and its resources. Each fact is decided here, once."""
