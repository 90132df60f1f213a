"""Where a checkpoint keeps its tensors, and what its name says. No framework is imported, and no pickle is run."""
