"""The first question: whether the two programs' results agree."""
