"""Tracing, floating-point traps and breakpoint sequences."""
