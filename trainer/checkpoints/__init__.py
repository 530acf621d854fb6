"""Checkpoint files: reading, writing, and choosing among them."""
