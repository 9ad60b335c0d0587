"""A sentence to translate in T5's vocabulary, and the start of its translation."""

SOURCE = [[13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1]]
TARGET = [[0, 644, 4598, 229, 19250, 5]]
