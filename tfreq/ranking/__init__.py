"""The second stage: the ranker, its training examples and losses, and calibration."""
