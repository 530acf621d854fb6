"""The order of rows, and the queue that carries them to the training step."""
