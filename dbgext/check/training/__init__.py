"""What one training run shows by itself: the way to each update, and what is wrong with it."""
