"""What the run looked like on the way, for the page."""
