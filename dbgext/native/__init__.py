"""Symbols, type layouts, stacks and return hooks of the debugged program."""
