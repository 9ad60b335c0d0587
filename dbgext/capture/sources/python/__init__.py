"""What a Python stack says of an operator: its line, its module, its step and that step's results."""
