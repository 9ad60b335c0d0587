"""Debugger commands: parse, call, render."""
