"""Metrics and their confidence intervals, as functions of NumPy arrays."""
