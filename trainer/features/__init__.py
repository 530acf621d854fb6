"""Encodes a table's cells as the features that a model gets, for training and for serving."""
