"""Results as text, JSON, tables and pictures."""
