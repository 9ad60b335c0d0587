"""The fallback for runs that record no edges, which goes by order, names and nearness."""
