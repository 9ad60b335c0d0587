"""What one run shows with no reference."""
