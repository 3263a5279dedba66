"""Training under any distribution strategy: the step, the optimizer, the loop and checkpoints."""
