"""Each framework's tensor adapter and operator hooks."""
