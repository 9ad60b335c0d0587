"""A process seen from outside: its symbols, type layouts, stacks and Python frames."""
