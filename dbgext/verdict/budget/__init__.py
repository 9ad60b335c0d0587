"""Step 2: how much error each pair may have, and whether it has more."""
