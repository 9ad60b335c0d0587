"""Metrics, tolerances, alignment and diagnosis."""
