"""Where calls come from, apart from breakpoints."""
