"""Writing, checking, restoring and pruning ordinary TensorFlow checkpoints."""
