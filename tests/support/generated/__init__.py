"""Damaged input for every parser. `PYTHONPATH=tests python -m generated SECONDS` runs more of it."""
