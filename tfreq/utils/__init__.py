"""Utilities that every other package may use: storage, locking, validation and the console."""
