"""Whether integer scales fit the data, and which layer of a quantised run adds the most error."""
