"""From a log to vocabularies, splits, samples and batches."""
