"""`divergence`: the loss is finite, but has gone far above what the run had reached, and stays there."""
