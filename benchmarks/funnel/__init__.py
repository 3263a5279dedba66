"""Retrieval, ranking, and both as one export."""
