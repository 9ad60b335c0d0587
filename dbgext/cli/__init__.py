"""Shell commands: parse, call, render."""
