"""Errors, files, text and logging: what every other package needs."""
