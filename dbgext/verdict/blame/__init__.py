"""Step 3: which operators made the errors, and why."""
