"""What every runtime's breakpoints share: following calls, steps, scopes and source lines."""
