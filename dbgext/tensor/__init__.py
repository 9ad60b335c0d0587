"""Where a tensor lies in memory, and how to read it."""
