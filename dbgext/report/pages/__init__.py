"""The self-contained HTML pages. These modules prepare values; all markup is in `templates/`."""
