"""Finds the items whose vectors have the greatest products with each query's."""
