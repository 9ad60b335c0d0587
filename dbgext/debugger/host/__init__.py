"""The debuggers. Nothing outside this package knows which one is running."""
