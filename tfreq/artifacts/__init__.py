"""The run directory, the files of a trained model, and the migration of earlier formats."""
