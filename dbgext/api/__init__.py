"""The functions that take any path: `open_run` and `compare`."""
