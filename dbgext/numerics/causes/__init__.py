"""Why two tensors differ. Each cause is a hypothesis that is checked against every element."""
