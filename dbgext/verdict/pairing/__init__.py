"""Step 1: which tensor of one run corresponds to which of the other."""
