"""Two runs: pair their tensors, budget each error, blame an operator, and check the coverage."""
