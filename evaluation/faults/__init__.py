"""The fault set: runs with a planted fault, and healthy pairs. `scripts/fault-scores` scores it."""
