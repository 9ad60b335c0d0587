"""What the readers of other tools' files have in common."""
