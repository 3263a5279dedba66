"""Rules that filter, merge, deduplicate and sort the rows of a log."""
