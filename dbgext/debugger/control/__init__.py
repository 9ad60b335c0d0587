"""Steering a stopped program: its lifecycle, breakpoints at locations and returns, and planted calls."""
