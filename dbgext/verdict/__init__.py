"""Two runs: pair their tensors, judge each pair, and name the first wrong operator."""
