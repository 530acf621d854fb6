"""Scoring checkpoints on the whole evaluation set, and keeping the scores."""
