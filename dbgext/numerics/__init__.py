"""Two tensors: metrics, tolerances, and the cause of a difference."""
