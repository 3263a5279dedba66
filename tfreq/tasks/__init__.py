"""The training batches and the losses of the two tasks: next item and click."""
