"""Detection of the user, item, time, label and feature columns of a table."""
