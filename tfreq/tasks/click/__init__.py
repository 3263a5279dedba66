"""The click task: predicting whether a user clicks a candidate."""
