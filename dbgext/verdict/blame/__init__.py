"""The second question: where the error of the results begins, and why."""
