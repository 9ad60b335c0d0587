"""Two checkpoints, weight by weight, whatever their formats and names."""
