"""One operator, recomputed in float64 from its own inputs, and the bound on its rounding error."""
