"""The next-item task: predicting which of all items a user chooses next."""
