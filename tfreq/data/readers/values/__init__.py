"""Parsers for the raw values of a column: labels, numbers, lists and vectors."""
