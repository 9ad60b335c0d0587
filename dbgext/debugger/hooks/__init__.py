"""What every runtime's breakpoints share, and the hooks for the user's own functions."""
