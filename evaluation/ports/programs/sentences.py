"""Two sentences in BERT's vocabulary. The first is padded."""

TOKENS = [
    [101, 1996, 3899, 2743, 2046, 1996, 3871, 102, 0, 0, 0],
    [101, 4199, 2003, 2019, 2214, 2103, 2007, 2116, 5231, 1012, 102],
]
