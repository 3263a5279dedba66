"""Named point-in-time features of a request and a candidate, for both tasks."""
