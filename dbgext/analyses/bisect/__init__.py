"""Searching many runs of a program for the setting that is to blame."""
