"""From a debugger's expression to a TensorView."""
